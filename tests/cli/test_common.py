from pathlib import Path

import pytest

import maskrl
from tests.cli.commands import SMALL, result_of, run


def test_code_is_named_by_flags_and_never_imported_unasked(tmp_path):
    source = tmp_path / "my_shop.py"
    source.write_text(
        "from tests.toys import Pick\nimport torch\n"
        "def net(): return torch.nn.LazyLinear(4)\n"
        "def legal(obs, info): return info['ok']\n"
        "def late(episode): return {'t': episode.env.t}\n"
    )
    out = tmp_path / "run"
    env = f"{source}:Pick"
    code = [
        "--encoder",
        f"{source}:net",
        "--mask",
        f"{source}:legal",
        "--callback",
        f"{source}:late",
    ]
    config = ["--env-config", "where=info.ok", "--env-config", '{"length": 3}']
    trained = result_of("train", env, "--steps", 1, "--out", out, *config, *code, *SMALL)
    assert trained["metrics"]["custom/t"] == 3
    for command in (["eval", out], ["train", "--resume", out, "--steps", 1]):
        refusal = run(*command, *code)
        assert refusal.exit_code == 1 and env in refusal.stderr and "--env" in refusal.stderr
        assert 3 in result_of(*command, *code, "--env", env)["metrics"].values()


def test_rules_and_memory_are_flags(tmp_path):
    env = "examples.sentence:Poet"
    rule = "examples.sentence:GRAMMAR"
    flags = ["--rule", rule, "--memory", "lstm", *SMALL]
    result_of("train", env, "--steps", 1, "--out", tmp_path, *flags)
    assert result_of("eval", tmp_path, "--env", env, "--episodes", 2)["random"]["episodes"] == 2


def test_a_team_takes_its_mapping_and_frozen_players_from_flags(tmp_path):
    env = "tests.team_toys:Picks"
    mapping = '{"agent_0": "own", "agent_1": "bot"}'
    flags = ["--policies", mapping, "--frozen", "bot=random", *SMALL]
    metrics = result_of("train", env, "--steps", 1, "--out", tmp_path, *flags)["metrics"]
    assert list(maskrl.load(tmp_path)) == ["own"] and "policy/bot/return" in metrics
    assert "random" in result_of("eval", tmp_path, "--env", env, "--episodes", 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train Nope-v0 --steps 1 --out run", "Cannot open 'Nope-v0'"),
        ("train CartPole-v1 --out run", "--steps is missing"),
        ("train CartPole-v1 --steps 1", "--out DIR"),
        ("train CartPole-v1 --steps many --out run", "whole number"),
        ("train CartPole-v1 --steps 1 --out run --gamma 2", "at most 1"),
        ("train CartPole-v1 --steps 1 --out run --gama 1", "--gamma"),
        ("train CartPole-v1 --steps 1 --out run --env-config 3", "KEY=VALUE"),
        ("train CartPole-v1 --steps 1 --out run --config typo.toml", "Did you mean 'gamma'"),
        ("train CartPole-v1 --steps 1 --out run --config twice.yaml", "given twice"),
        ("train CartPole-v1 --steps 1 --out run --config absent.json", "Cannot read"),
        ("train CartPole-v1 --steps 1 --out typo.toml", "is a file"),
        ("train --resume run", "does not exist"),
        ("eval .", "holds twice.yaml, typo.toml"),
    ],
)
def test_a_mistake_gets_one_message_and_no_traceback(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("typo.toml").write_text("gama = 1")
    Path("twice.yaml").write_text("lr: 1\nlr: 2")
    result = run(*arguments.split())
    assert result.exit_code != 0 and words in result.stderr and not Path("run").exists()


def test_columns_and_bad_rows_from_the_command_line(tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("a,b,move,done\n1,2,0,0\n3,x,1,0\n5,6,1,1\n")
    columns = ["--column", "obs=a,b", "--column", "action=move"]
    refused = run("inspect", log, *columns)
    assert refused.exit_code == 1 and "row 1 (line 3)" in refused.stderr
    assert result_of("inspect", log, *columns, "--skip-bad")["skipped"] == 1
    cloned = run("clone", log, *columns, "--skip-bad", "--beta", 0, "--out", tmp_path / "run")
    assert cloned.exit_code == 0 and "maskrl: warning: Skipped 1 bad rows" in cloned.stderr
