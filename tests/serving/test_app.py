"""`maskrl serve` over real HTTP on loopback."""

import json
import threading
from functools import partial

import jsonschema
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation

from maskrl.spec.spaces import plain
from tests.serving.servers import ask_a_server, serving
from tests.set_toys import Follow, Nearest, Queue
from tests.team_toys import Picks
from tests.toys import Fixed, Pick, box, roughened, trainer


def check_against_openapi(ask, request, answer):
    route = ask("/openapi.json")[1]["paths"]["/act"]["post"]
    for value, part in [(request, route["requestBody"]), (answer, route["responses"]["200"])]:
        jsonschema.validate(
            json.loads(json.dumps(plain(value))), part["content"]["application/json"]["schema"]
        )


@pytest.mark.parametrize("where", ["obs", "info", "method"])
def test_it_answers_as_the_policy_acts(where, tmp_path):
    policy = roughened(trainer(partial(Pick, where)).policy)
    env = Pick(where)
    with serving(policy, tmp_path) as (ask, _):
        for seed in range(10):
            obs, info = env.reset(seed=seed)
            request = {"obs": obs, "info": info, "probs": True}
            request |= {"mask": env.mask} if where == "method" else {}
            status, answer = ask("/act", request)
            assert status == 200 and answer["action"] == policy.act(obs, mask=env.mask)
            assert answer["probs"] == pytest.approx(
                policy.probs([obs], mask=[env.mask])[0], abs=1e-5
            )
        check_against_openapi(ask, request, answer)


@pytest.mark.parametrize("form", ["padded", "dicts", "graph"])
def test_sets_may_be_larger_than_in_training(form, tmp_path):
    make, settings = (
        (Follow, {"candidates": "obs"})
        if form == "graph"
        else (partial(Nearest, form), Nearest.settings(form))
    )
    policy = roughened(trainer(make, **settings).policy)
    obs, _ = (make(15) if form == "graph" else make(slots=15)).reset(seed=3)
    sent = obs._asdict() if form == "graph" else obs
    if form == "padded":
        sent["rows"] = np.nan_to_num(obs["rows"])
    given = {"mask": [1] * len(obs.nodes)} if form == "graph" else {}
    with serving(policy, tmp_path) as (ask, _):
        status, answer = ask("/act", {"obs": sent} | given)
        assert (status, answer) == (200, {"action": policy.act(obs, **given)})
        check_against_openapi(ask, {"obs": sent} | given, answer)


def test_a_larger_graph_without_a_mask_is_answered_with_the_warning_of_act(tmp_path):
    policy = roughened(trainer(Follow, candidates="obs").policy)
    obs, _ = Follow(15).reset(seed=3)
    with pytest.warns(UserWarning, match="more rows than") as caught:
        action = policy.act(obs)
    with serving(policy, tmp_path) as (ask, _):
        status, answer = ask("/act", {"obs": obs._asdict()})
        assert (status, answer) == (200, {"action": action, "warning": str(caught[0].message)})
        check_against_openapi(ask, {"obs": obs._asdict()}, answer)


def test_the_client_carries_the_memory(tmp_path):
    space = spaces.Dict(pick=spaces.Discrete(3), spend=box(1))
    policy = roughened(trainer(Fixed(box(2), space), memory="lstm").policy)
    episode = policy.episode()
    answer = {}
    with serving(policy, tmp_path) as (ask, _):
        for obs in np.eye(2, dtype=np.float32)[[0, 1, 1]]:
            _, answer = ask("/act", {"obs": obs, "state": answer.get("state")})
            assert answer["action"] == plain(episode.act(obs))
        assert "numbers of the last answer" in ask("/act", {"obs": obs, "state": [1]})[1]["error"]


def test_a_team_answers_by_agent_and_leaves_out_who_waits(tmp_path):
    env = Picks((3, 5))
    team = trainer(partial(Picks, (3, 5))).policy
    observations, _ = env.reset(seed=0)
    with serving(team, tmp_path) as (ask, _):
        _, answer = ask("/act", {"obs": observations})
        assert answer == {"action": team.act(observations)}
        check_against_openapi(ask, {"obs": observations}, answer)
        observations["agent_0"]["action_mask"][:] = 0
        assert list(ask("/act", {"obs": observations})[1]["action"]) == ["agent_1"]
        assert "'stranger'" in ask("/act", {"obs": {"stranger": 1}})[1]["error"]
        misnamed = {"obs": observations, "mask": {"Agent_1": [1, 0, 0, 0, 0]}}
        assert "'Agent_1'" in ask("/act", misnamed)[1]["error"]


def test_agents_that_do_not_act_keep_their_memory(tmp_path):
    observations, _ = Picks((3, 5)).reset(seed=0)
    with serving(trainer(partial(Picks, (3, 5)), memory="lstm").policy, tmp_path) as (ask, _):
        before = ask("/act", {"obs": observations})[1]["state"]
        del observations["agent_1"]
        after = ask("/act", {"obs": observations, "state": before})[1]["state"]
    assert after["agent_1"] == before["agent_1"] and after["agent_0"] != before["agent_0"]


def test_keys_that_are_numbers_are_sent_as_text(tmp_path):
    env = Fixed(spaces.Dict({0: box(1), 1: box(2)}), spaces.Discrete(3))
    request = {"obs": {"0": [0.5], "1": [0.1, 0.2]}}
    with serving(trainer(env).policy, tmp_path) as (ask, _):
        status, answer = ask("/act", request)
        assert status == 200
        check_against_openapi(ask, request, answer)


def test_bad_requests_are_refused_and_a_bad_row_fails_only_itself(tmp_path):
    obs, _ = Pick().reset(seed=0)
    bad = {
        "allows no action": {"obs": obs, "mask": [0] * 6},
        "has shape": {"obs": obs | {"x": [1, 2]}},
        "NaN": {"obs": obs | {"x": [float("nan")] * 6}},
        "no field 'masks'": {"obs": obs, "masks": [1] * 6},
        'Send {"obs"': [1],
    }
    with serving(trainer(Pick).policy, tmp_path, token="secret") as (ask, _):
        assert ask("/act", {"obs": obs})[0] == 401 and ask("/health")[0] == 200
        assert ask("/act", {"obs": obs}, Authorization="Bearer guess")[0] == 401
        ask = partial(ask, Authorization="Bearer secret")
        for message, request in bad.items():
            status, answer = ask("/act", request)
            assert status == 422 and message in answer["error"]
        assert ask("/act", "[" * 10_000)[0] == 422 and ask("/act", " " * 30_000)[0] == 413
        assert ask("/act_batch", {"rows": [{"obs": obs}], "probs": True})[0] == 422
        status, answer = ask("/act_batch", {"rows": [*bad.values(), {"obs": obs}]})
        assert status == 200 and ["error" in x for x in answer["rows"]] == [True] * 5 + [False]


@pytest.mark.parametrize("has_sets", [False, True])
def test_seconds_in_place_of_minutes_get_a_warning_here_and_in_act(has_sets, tmp_path):
    make, settings, key = (Nearest, Nearest.settings(), "rows") if has_sets else (Pick, {}, "x")
    policy = trainer(make, **settings).learn(1).policy
    obs, _ = make().reset(seed=1)
    obs[key] = np.nan_to_num(obs[key])
    with serving(policy, tmp_path) as (ask, _):
        assert "warning" not in ask("/act", {"obs": obs})[1]
        obs[key] *= 60
        assert key in ask("/act", {"obs": obs})[1]["warning"]
    with pytest.warns(UserWarning, match="far outside training"):
        policy.act(obs)


def test_a_newer_checkpoint_takes_over_and_a_damaged_one_does_not(tmp_path):
    policy = trainer(Pick).policy
    request = {"obs": Pick().reset(seed=0)[0], "probs": True}
    with serving(policy, tmp_path) as (ask, served):
        first = ask("/act", request)
        roughened(policy).save(tmp_path)
        reloading = threading.Thread(target=served.reload_if_changed)
        reloading.start()
        while reloading.is_alive():
            assert ask("/act", request)[0] == 200
        second = ask("/act", request)
        assert second != first

        (tmp_path / "policy.json").rename(tmp_path / "away")
        served.reload_if_changed()
        (tmp_path / "away").rename(tmp_path / "policy.json")
        served.reload_if_changed()
        assert not ask("/health")[1]["stale"]

        (tmp_path / "policy.json").write_text("{")
        served.reload_if_changed()
        assert ask("/act", request) == second and ask("/health")[1]["stale"]


def test_the_command_serves(tmp_path):
    trainer(Pick).policy.save(tmp_path)
    request = {"obs": Pick().reset(seed=0)[0]}
    assert ask_a_server(["serve", str(tmp_path)], "act", request)[0] == 200


def request_validator(ask):
    body = ask("/openapi.json")[1]["paths"]["/act"]["post"]["requestBody"]
    return jsonschema.Draft202012Validator(body["content"]["application/json"]["schema"])


ONLY_2 = [0, 0, 1, 0, 0, 0]
ONLY_4 = [0, 0, 0, 0, 1, 0]
X = [0.0] * 6


@pytest.mark.parametrize(
    ("where", "without", "with_own"),
    [
        ("obs", {"obs": {"x": X}}, {"obs": {"x": X, "action_mask": ONLY_2}}),
        ("info", {"obs": X, "info": {}}, {"obs": X, "info": {"action_mask": ONLY_2}}),
        ("method", {"obs": X, "info": {"action_mask": ONLY_2}}, None),
    ],
)
def test_schema_and_server_agree_on_where_a_mask_must_be(where, without, with_own, tmp_path):
    cases = [(without, None), (without | {"mask": ONLY_4}, 4), (without | {"mask": [0] * 6}, None)]
    if with_own:
        cases += [(with_own, 2), (with_own | {"mask": ONLY_4}, 4)]
    with serving(trainer(partial(Pick, where)).policy, tmp_path) as (ask, _):
        validator = request_validator(ask)
        for request, action in cases:
            assert ask("/act", request)[1].get("action") == action
            assert validator.is_valid(request) == (action is not None)


@pytest.mark.parametrize("policies", [{"agent_0": "a", "agent_1": "b"}, "shared"])
@pytest.mark.parametrize("where", ["obs", "info", "method"])
def test_a_teams_schema_requires_masks_too(where, policies, tmp_path):
    observations, infos = plain(Picks(where=where).reset(seed=0))
    bare = {a: {"x": x["x"]} for a, x in observations.items()} if where == "obs" else observations
    masks = {agent: [0, 1, 0, 0] for agent in bare}
    cases = [
        ({"obs": bare}, False),
        ({"obs": bare, "mask": masks}, True),
        ({"obs": observations, "info": infos}, where != "method"),
    ]
    if isinstance(policies, dict):  # Then the schema knows the agents by name.
        cases.append(({"obs": bare, "mask": {"agent_0": [0, 1, 0, 0]}}, False))
        cases.append(({"obs": {"agent_0": bare["agent_0"]}, "mask": masks}, False))
    team = trainer(partial(Picks, where=where), policies=policies).policy
    with serving(team, tmp_path) as (ask, _):
        validator = request_validator(ask)
        for request, is_sound in cases:
            assert (ask("/act", request)[0] == 200) == validator.is_valid(request) == is_sound


@pytest.mark.parametrize(
    ("fields", "start", "end"),
    [
        ({}, 'info["action_mask"] and mask are both missing', "0 for illegal."),
        ({"mask": [1, 4]}, "mask is a list of 2", "6 flags, 1 for legal and 0 for illegal."),
        ({"info": {"action_mask": 3}}, 'info["action_mask"] is 3', "0 for illegal."),
        ({"mask": [0] * 6}, "mask allows no action", "once the episode has ended."),
        ({"mask": [2] * 6}, "mask holds 2 at index 0", "for each option."),
    ],
)
def test_a_refusal_speaks_of_the_requests_fields(fields, start, end, tmp_path):
    with serving(trainer(partial(Pick, "info")).policy, tmp_path) as (ask, _):
        status, answer = ask("/act", {"obs": X} | fields)
    assert status == 422
    assert answer["error"].startswith(start) and answer["error"].endswith(end)


@pytest.mark.parametrize("form", ["sequence", "graph"])
def test_a_set_that_does_not_fit_is_asked_for_in_json(form, tmp_path):
    if form == "graph":
        policy, wanted = trainer(Follow, candidates="obs").policy, "nodes, edges and edge_links."
    else:
        policy = trainer(partial(Nearest, form), **Nearest.settings(form)).policy
        wanted = "Send a list of its rows."
    with serving(policy, tmp_path) as (ask, _):
        assert ask("/act", {"obs": 3, "mask": [1, 1]})[1]["error"].endswith(wanted)


def test_a_mask_that_allows_a_missing_row_is_told_which(tmp_path):
    policy = trainer(Nearest, **Nearest.settings()).policy
    obs = {"rows": np.zeros((6, 3)), "present": [1, 1, 0, 1, 0, 0]}
    with serving(policy, tmp_path) as (ask, _):
        status, answer = ask("/act", {"obs": obs, "mask": [0, 1, 0, 1, 1, 0, 1]})
    assert status == 422
    assert answer["error"].startswith('The mask allows row 4 of obs["rows"], which does not exist')


def test_each_answer_warns_of_a_mask_that_lacks_the_flag_of_waiting(tmp_path):
    policy = trainer(partial(Nearest, "sequence"), **Nearest.settings("sequence")).policy
    obs = {"rows": [[0.1, 0.2, 1], [0.3, 0.4, 0]]}
    with serving(policy, tmp_path) as (ask, _):
        for _ in range(2):
            assert "more rows than" in ask("/act", {"obs": obs, "mask": [0, 1]})[1]["warning"]
        assert ask("/act", {"obs": obs, "mask": [0, 1, 0]}) == (200, {"action": 1})


def test_a_checkpoint_with_other_spaces_takes_over_with_a_warning(tmp_path, capsys):
    with serving(trainer(Pick).policy, tmp_path) as (_, served):
        for size, is_warned in [(6, False), (4, True)]:
            trainer(partial(Pick, n=size)).learn(1).policy.save(tmp_path)
            served.reload_if_changed()
            assert served.player.action_space.n == size
            assert ("its spaces differ" in capsys.readouterr().err) == is_warned


def test_a_value_that_is_no_number_is_named(tmp_path):
    with serving(trainer(partial(Pick, "info")).policy, tmp_path) as (ask, _):
        status, answer = ask("/act", {"obs": [0, 0, None, 0, 0, 0], "mask": [1] * 6})
    assert status == 422 and "a list of 6 with None at index 2" in answer["error"]


def test_a_mask_may_have_keys_that_are_numbers(tmp_path):
    env = Fixed(box(1), spaces.Dict({0: spaces.Discrete(2), 1: spaces.Discrete(3)}))
    with serving(trainer(env).policy, tmp_path) as (ask, _):
        _, answer = ask("/act", {"obs": [0], "mask": {"0": [0, 1], "1": [0, 0, 1]}})
    assert answer == {"action": {"0": 1, "1": 2}}


def with_mask_in_tuple():
    env = Fixed(spaces.Tuple([box(1), spaces.Box(1, 1, (3,), np.int8)]), spaces.Discrete(3))
    return env, {"mask": "obs.1"}


def with_ignored_text():
    space = spaces.Dict(x=box(1), t=spaces.Dict(a=spaces.Text(3), b=box(1)))
    return Fixed(space, spaces.Discrete(2)), {"ignore": ["obs.t"]}


def with_nested_action():
    space = spaces.Dict(pick=spaces.Discrete(3), spend=box(1))
    return Fixed(box(1), space, {"action_mask": {"pick": [0, 1, 1]}}), {}


@pytest.mark.parametrize(
    "make",
    [
        lambda: (Pick("tail"), {"mask": "tail"}),
        lambda: (Pick("list"), {"mask": "list:info.moves"}),
        lambda: (Fixed(box(1), spaces.Discrete(2), {"a": {"b": [0, 1]}}), {"mask": "info.a.b"}),
        lambda: (FrameStackObservation(Pick(), 2), {}),
        lambda: (Queue(), {"ignore": ["obs.note"]}),
        with_ignored_text,
        lambda: (Fixed(box(1), box(2)), {}),
        with_mask_in_tuple,
        with_nested_action,
    ],
)
def test_what_an_environment_gives_fits_the_schema(make, tmp_path):
    env, settings = make()
    policy = trainer(env, **settings).policy
    obs, info = env.reset(seed=0)
    request = {"obs": obs, "info": info}
    with serving(policy, tmp_path) as (ask, _):
        _, answer = ask("/act", request)
        assert answer == {"action": plain(policy.act(obs, info))}
        check_against_openapi(ask, request, answer)
