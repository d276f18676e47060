"""`maskrl serve` over real HTTP on loopback."""

import http.client
import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from functools import partial

import jsonschema
import numpy as np
import pytest
import uvicorn
from gymnasium import spaces

import maskrl
from maskrl.serving.app import make_app
from maskrl.serving.reloading import ServedPlayer
from maskrl.spec.spaces import plain
from tests.set_toys import Follow, Nearest
from tests.team_toys import Picks
from tests.toys import Fixed, Pick, box, roughened, trainer


def send(port, route, body=None, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
        text = body if isinstance(body, str | None) else json.dumps(plain(body))
        connection.request("GET" if body is None else "POST", route, text, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())


@contextmanager
def serving(player, folder, token=None):
    """Yield a function that sends a request, and the `ServedPlayer`."""
    player.save(folder)
    served = ServedPlayer(folder, partial(maskrl.load, folder))
    server = uvicorn.Server(uvicorn.Config(make_app(served, token, 20_000), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield partial(send, listener.getsockname()[1]), served
        finally:
            server.should_exit = True
            thread.join()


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
    with serving(policy, tmp_path) as (ask, _):
        status, answer = ask("/act", {"obs": sent})
        assert (status, answer) == (200, {"action": policy.act(obs)})
        check_against_openapi(ask, {"obs": sent}, answer)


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
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "maskrl", "serve", str(tmp_path), "--port", str(port)]
    with subprocess.Popen(command) as server:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)) or server.poll() is not None:
                        break
                time.sleep(0.1)
            assert send(port, "/act", {"obs": Pick().reset(seed=0)[0]})[0] == 200
        finally:
            server.terminate()
