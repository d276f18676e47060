"""The commands of docs/tutorial.md run as they are written, but shorter."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from benchmarks import tutorial
from examples import servers
from tests.cli.commands import run
from tests.serving.servers import ask_a_server

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
EXAMPLE = (ROOT / "examples/servers.py").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)


def arguments_of(program):
    """Return the arguments of the page's one command that begins with these words."""
    (command,) = (block for block in blocks("console") if block.startswith(program))
    return shlex.split(command.replace("\\\n", ""))[1:]


def wording(text):
    """Return the text without its figures and line breaks, which vary."""
    return " ".join(re.sub(r"-?\d[\d,.:]*", "N", text).split())


def shown_output(beginning):
    (output,) = (block for block in blocks("text") if block.startswith(beginning))
    return wording(output)


@pytest.fixture
def example(tmp_path, monkeypatch):
    """The reader's copy of the example, in the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # Importing the copy adds its folder.
    path = tmp_path / "servers.py"
    path.write_text(EXAMPLE, encoding="utf-8")
    yield path
    sys.modules.pop("servers", None)


def test_the_code_on_the_page_is_the_example_file():
    _docstring, code = EXAMPLE.split("\n\n", 1)
    assert "\n\n".join(blocks("python")) == code


def test_check_finds_the_mistake(example):
    right, wrong = re.search(r"change `(.*?)` to `(.*?)`", PAGE).groups()
    example.write_text(EXAMPLE.replace(right, wrong), encoding="utf-8")
    result = run(*arguments_of("maskrl check"), "--steps", 500)
    assert result.exit_code == 1
    assert wording(result.stdout) == shown_output("observation space")


def test_check_train_compare_and_serve(example):
    checked = run(*arguments_of("maskrl check"), "--steps", 500)
    assert checked.stdout.endswith("No problems found.\n")

    trained = run(*arguments_of("maskrl train"), "--steps", 20_000)
    assert shown_output("maskrl: found").endswith(wording(trained.stdout.splitlines()[-1]))

    compared = run(*arguments_of("maskrl eval"), "--episodes", 5)
    assert wording(compared.stdout) == shown_output("policy")
    policy, heuristic, _ = map(float, re.findall(r"mean return (\S+)", compared.stdout))
    assert policy > 0.85 * heuristic  # Random legal play earns 0.75 of it.

    address, *_, request = arguments_of("curl")
    status, answer = ask_a_server(arguments_of("maskrl serve"), address.split("/")[1], request)
    assert status == 200
    assert answer["action"] in (2, 3, servers.DECLINE)


def test_the_picture_is_drawn(tmp_path):
    tutorial.curve(steps=1, episodes=2, out=tmp_path / "curve.png")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
