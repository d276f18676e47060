"""Files that the real tools wrote, against the totals of the environments that they ran in."""

import json
from pathlib import Path

import pytest

import maskrl
from maskrl.data.trees import arrays_of

FIXTURES = Path(__file__).parents[3] / "shared" / "fixtures"
TRUTHS = [x for x in sorted(FIXTURES.rglob("truth.json")) if not x.with_suffix(".npz").exists()]


def total(trees):
    return sum(array.sum(dtype=float) for tree in trees for _, array in arrays_of(tree))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("path", TRUTHS, ids=lambda path: path.parent.name)
def test_a_real_file_reads_with_no_argument_and_can_be_learnt_from(path):
    truth = json.loads(path.read_text(encoding="utf-8"))
    data = maskrl.read_dataset(path.parent / truth["path"])
    found = {
        "episodes": len(data),
        "steps": data.steps,
        "return_sum": data.returns.sum(),
        "terminated": sum(x.terminated for x in data),
        "truncated": sum(x.truncated for x in data),
        "obs_sum": total(x.observations for x in data),
        "action_sum": total(x.actions for x in data),
        "legal_sum": None if data[0].masks is None else total(x.masks for x in data),
    }
    assert found == pytest.approx({name: truth[name] for name in found}, abs=1e-3)
    assert sorted(map(len, data)) == truth["episode_lengths_sorted"]
    assert maskrl.MARWIL(data, progress=False).learn(epochs=1).metrics["policy_loss"] > -99
