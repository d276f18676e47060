import math
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from maskrl.policy import checkpoint
from maskrl.report.runs import RunLog, read_runs
from maskrl.report.seeds import group_seeds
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


def test_runs_that_differ_only_in_their_seed_become_a_mean_with_students_interval():
    def run(seed, lr, values):
        rows = [{"steps": 10 * step, "return": x} for step, x in enumerate(values, 1)]
        return RunLog(f"{lr}-{seed}", rows, {"seed": seed, "lr": lr}, [])

    runs = [run(0, 1, [1, 2, 9]), run(1, 1, [2, 4]), run(2, 1, [3, 6]), run(0, 2, [5])]
    merged, alone = group_seeds(runs)
    assert alone is runs[3] and merged.settings["seed"] == "0, 1, 2"
    assert merged.series("return")[1].tolist() == [2, 4]
    assert merged.series("return/margin")[1] == pytest.approx([2.484, 4.968], abs=1e-3)


def test_seeds_are_averaged_only_where_all_have_logged_and_runs_from_logs_by_epoch():
    early = [{"steps": 10, "return": -100}, {"steps": 20, "return": 1}]
    late = [{"steps": 10}, {"steps": 20, "return": 3}]
    (merged,) = group_seeds([RunLog("", x, {"seed": s}, []) for s, x in enumerate([early, late])])
    assert np.array(merged.series("return")).tolist() == [[20], [2]]

    def clone(seed, steps_an_epoch):
        rows = [{"steps": x * steps_an_epoch, "epochs": x, "q": x + seed} for x in (1, 2)]
        return RunLog("", rows, {"seed": seed}, [])

    (merged,) = group_seeds([clone(0, 100), clone(1, 150)])
    assert np.array(merged.series("q")).tolist() == [[1, 2], [1.5, 2.5]]


def test_a_metric_that_only_some_seeds_have_is_named():
    rows = [{"steps": 10, "return": 1}, {"steps": 10, "return": 3, "custom/queue": 5}]
    with pytest.warns(UserWarning, match="Only some of 0, 1 have logged custom/queue"):
        group_seeds([RunLog(str(s), [x], {"seed": s, "lr": 1}, []) for s, x in enumerate(rows)])


@pytest.mark.parametrize("is_lambda", [True, False])
def test_only_runs_under_the_same_mask_are_seeds_and_no_name_gets_a_warning(is_lambda, tmp_path):
    parts = box(2), spaces.Discrete(2), {"action_mask": [1, 0]}
    env = (lambda: Fixed(*parts)) if is_lambda else partial(Fixed, *parts)
    for seed, mask in enumerate(["info.action_mask", "none", "info.action_mask"]):
        trainer(env, mask=mask, seed=seed, out=tmp_path / str(seed)).learn(1)
    with pytest.warns(UserWarning, match="0, 2 are averaged as seeds"):
        groups = group_seeds(read_runs(sorted(tmp_path.iterdir())))
    assert [run.settings["seed"] for run in groups] == ["0, 2", 1]
    assert [run.settings["mask"] for run in groups] == ["info.action_mask", "none"]
