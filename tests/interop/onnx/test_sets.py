"""Exports of policies over sets, against `Policy.act` with other numbers of rows."""

from functools import partial

import numpy as np

from examples import fleet
from tests.interop.onnx.test_export import exported, rough
from tests.set_toys import Follow, Nearest


def test_a_padded_set_of_any_length_and_a_pick_of_padding_is_flagged(tmp_path):
    policy = rough(Nearest, **Nearest.settings(), attention_layers=1)
    run = exported(policy, tmp_path)
    for slots in (1, 6, 30):
        batch = [Nearest(slots=slots).reset(seed=seed)[0] for seed in range(8)]
        feed = {key: np.array([obs[key] for obs in batch]) for key in batch[0]}
        assert run(**feed)["action"].tolist() == policy.act_batch(batch).tolist()
    feed["action_mask"][0], feed["present"][0] = 1, 0
    assert run(**feed)["empty_mask"].tolist() == [True] + [False] * 7


def test_two_sequences_under_a_table_of_pairs(tmp_path):
    policy = rough(fleet.Fleet, **fleet.DECLARATIONS, attention_layers=1)
    run = exported(policy, tmp_path)
    env = fleet.Fleet()
    obs, info = env.reset(seed=0)
    for _ in range(40):
        vehicles, jobs = len(obs["vehicles"]), len(obs["jobs"])
        table = info["action_mask"][:vehicles, [*range(jobs), fleet.WAIT]]
        flags = {f"{key}.exists": np.ones((1, len(obs[key]))) for key in ("vehicles", "jobs")}
        result = run(**{key: x[None] for key, x in obs.items()}, **flags, action_mask=table[None])
        assert {x: result[x][0] for x in ("vehicle", "job")} == policy.act(obs, mask=table)
        obs, *_, info = env.step(fleet.nearest_vehicle(env))


def test_a_graph_without_a_mask(tmp_path):
    policy = rough(partial(Follow, 9), candidates="obs", attention_layers=1)
    run = exported(policy, tmp_path)
    for seed in range(8):
        graph = Follow(9).reset(seed=seed)[0]
        feed = {f"obs.{name}": value[None] for name, value in graph._asdict().items()}
        feed |= {"obs.exists": np.ones((1, len(graph.nodes))), "obs.edge_exists": np.ones((1, 3))}
        assert run(**feed)["action"][0] == policy.act(graph)
