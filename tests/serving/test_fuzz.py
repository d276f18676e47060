"""Requests that schemathesis draws from the server's own OpenAPI document, sound and unsound.

For a longer search, set MASKRL_FUZZ_EXAMPLES to the number of requests of each sort.
"""

import os
import re
from functools import partial

import hypothesis
import numpy as np
import pytest
import requests
import schemathesis
from gymnasium import spaces
from hypothesis.configuration import set_hypothesis_home_dir
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from maskrl import rules
from tests.serving.servers import serving
from tests.set_toys import Nearest
from tests.team_toys import Picks
from tests.toys import Fixed, Pick, box, trainer

EXAMPLES = int(os.environ.get("MASKRL_FUZZ_EXAMPLES", "24"))
CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
FOR_PYTHON = re.compile(r"\b(mask|policies|rule|on_empty_mask)=|Acting on them raised|\bact a set")
"""Advice that a client cannot follow, and the words for an exception that nothing foresaw."""


def mask_in(request, place):
    """The mask in force: the request's own field, or else that in `obs` or `info`."""
    if request.get("mask") is not None:
        return rounded(request["mask"])
    return rounded(request[place]["action_mask"])


def rounded(mask):
    """Flags are read as float32, in which 5e-324 is a 0."""
    if isinstance(mask, list):
        return [rounded(x) for x in mask]
    return None if mask is None else float(np.float32(mask))


def one_is_legal(place, request, action):
    return mask_in(request, place)[action] == 1


def part_is_legal(mask, part, action):
    """One of two parts has no mask, flags, or a row of flags for each value of the other."""
    if np.ndim(mask) == 2:
        mask = mask[action[1 - part]]
    return mask is None or mask[action[part]] == 1


def parts_are_legal(sizes, request, action):
    mask = mask_in(request, "info")
    if all(isinstance(flag, int | float) for flag in mask):
        if len(mask) == sizes[0]:  # One vocabulary for all parts.
            return all(mask[value] == 1 for value in action)
        starts = np.cumsum([0, *sizes[:-1]])
        return all(mask[start + value] == 1 for start, value in zip(starts, action, strict=True))
    if len(mask) == len(sizes):
        return all(part_is_legal(own, part, action) for part, own in enumerate(mask))
    return np.array(mask)[tuple(action)] == 1


def ranking_is_legal(request, action):
    return action[0] != action[1] and parts_are_legal([3, 3], request, action)


def row_is_legal(request, action):
    row_count = len(request["obs"]["rows"])
    mask = mask_in(request, "obs")
    return mask[action] == 1 and (action < row_count or action == len(mask) - 1)


def team_is_legal(request, actions):
    """Each agent that has a legal action takes one, and no other agent acts."""
    masks = {
        agent: mask_in({"obs": obs, "mask": (request.get("mask") or {}).get(agent)}, "obs")
        for agent, obs in request["obs"].items()
    }
    can_act = {agent for agent, mask in masks.items() if any(mask)}
    return set(actions) == can_act and all(masks[x][actions[x]] == 1 for x in actions)


def with_mask_in_info(sizes, mask, **settings):
    env = Fixed(box(2), spaces.MultiDiscrete(sizes), {"action_mask": mask})
    return trainer(env, **settings)


# By kind: its trainer, the check of an action, and whether every request that fits the schema
# must be answered. No schema can say that a rule leaves a way on, or that a flag's row exists.
KINDS = {
    "discrete": (partial(trainer, Pick), partial(one_is_legal, "obs"), True),
    "joint mask": (
        partial(with_mask_in_info, [3, 4], np.ones((3, 4), np.int8)),
        partial(parts_are_legal, [3, 4]),
        False,
    ),
    "rule": (
        partial(with_mask_in_info, [3, 3], np.ones(6, np.int8), rule=rules.NoRepeat()),
        ranking_is_legal,
        False,
    ),
    "set": (
        partial(trainer, partial(Nearest, "sequence"), **Nearest.settings("sequence")),
        row_is_legal,
        False,
    ),
    "memory": (
        partial(trainer, partial(Pick, "method"), memory="lstm", memory_size=2),
        partial(one_is_legal, None),
        True,
    ),
    "team": (partial(trainer, partial(Picks, (2, 3))), team_is_legal, True),
}


@pytest.fixture
def session(tmp_path):
    """A client that ignores proxies, while Hypothesis keeps its files out of the checkout."""
    set_hypothesis_home_dir(tmp_path / "hypothesis")
    with requests.Session() as client:
        client.trust_env = False
        yield client


@pytest.mark.filterwarnings("ignore:.*more rows than the action", "ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_no_request_gets_a_server_error_or_an_illegal_action(kind, session, tmp_path):
    make_trainer, is_legal, takes_all = KINDS[kind]
    checked = []

    def judge(request, answer, is_sound):
        if "error" in answer:
            assert not FOR_PYTHON.search(answer["error"])
            assert not (is_sound and takes_all), answer["error"]
            return
        assert is_legal(request, answer["action"])
        if answer["action"] != {}:
            checked.append(request)

    with serving(make_trainer().policy, tmp_path / "policy") as (ask, _):
        (port,) = ask.args
        document = ask("/openapi.json")[1]
        schema = schemathesis.openapi.from_dict(document, config=schemathesis.Config())
        schema.config.generation.codec = None  # Listing a codec's characters takes seconds.

        def fuzz(route, mode, examples):
            @hypothesis.given(schema[route]["POST"].as_strategy(mode))
            @hypothesis.settings(
                max_examples=examples,
                derandomize=True,
                database=None,
                deadline=None,
                suppress_health_check=list(hypothesis.HealthCheck),
            )
            def send(case):
                base_url = f"http://127.0.0.1:{port}"
                response = case.call(base_url, session, allow_redirects=False)
                case.validate_response(response, CHECKS)
                answer = response.json()
                is_sound = mode is GenerationMode.POSITIVE and response.status_code != 413
                if "rows" in answer:
                    for request, row in zip(case.body["rows"], answer["rows"], strict=True):
                        judge(request, row, is_sound)
                else:
                    judge(case.body, answer, is_sound)

            send()

        fuzz("/act", GenerationMode.POSITIVE, EXAMPLES)
        fuzz("/act", GenerationMode.NEGATIVE, EXAMPLES // 2)
        fuzz("/act_batch", GenerationMode.POSITIVE, EXAMPLES // 4)
    assert len(checked) >= EXAMPLES // 4
