import math

import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from maskrl.policy import checkpoint
from maskrl.report.runs import read_runs
from tests.toys import Fixed, box, trainer


def test_usage_and_the_most_entropy_follow_the_mask_also_across_a_resume(tmp_path):
    env = Fixed(box(1), spaces.MultiDiscrete([3, 2]), {"action_mask": [1, 1, 0, 0, 1]})
    assert trainer(env, out=tmp_path).learn(64).metrics["max_entropy"] == pytest.approx(math.log(2))
    maskrl.PPO.resume(tmp_path, env, progress=False).learn(64)
    first, second = read_runs([tmp_path])[0].usage
    assert first.legal.tolist() == [1, 1, 0]
    assert second.legal.tolist() == [0, 1]
    assert second.chosen.tolist() == [0, 1]
    assert first.chosen[1] == np.mean([action[0] for action in env.actions])


@pytest.mark.parametrize(
    ("records", "name"),
    [
        ({"env": {"name": "Train-v0"}}, "Train-v0"),
        ({"env": None}, None),
    ],
)
def test_a_run_from_logs_may_have_no_environment_and_has_no_usage(records, name, tmp_path):
    document = {"algorithm": "MARWIL", "seed": 0, "settings": {}, "learners": ["left"]}
    checkpoint.write(tmp_path, "run", document | records, {"learner.0.moments": np.zeros(1)})
    (tmp_path / "metrics.jsonl").write_text('{"steps": 1}\n')
    (run_log,) = read_runs([tmp_path])
    assert run_log.settings["environment"] == name
    assert run_log.usage == []
