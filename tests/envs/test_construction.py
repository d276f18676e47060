import inspect
import sys
import types

import gymnasium as gym
import pytest
from click.testing import CliRunner

import maskrl
from maskrl.cli.main import main
from maskrl.envs.construction import EnvConfig
from maskrl.envs.make import make_envs
from tests.team_toys import Picks
from tests.toys import Pick, trainer


class NeedsDict(Pick):
    def __init__(self, config=None):
        super().__init__(n=config.get("n", 3))


class NeedsNone(Pick):
    def __init__(self, config=None):
        super().__init__(n=({"n": 3} if config is None else config)["n"])


class NeedsContext(Pick):
    def __init__(self, config={"n": 3}):  # noqa: B006
        super().__init__(n=config["n"] + config.worker_index)


class Positional(Pick):
    def __init__(self, config, /):
        super().__init__(n=config.get("n", 3))


class Keeps(Pick):
    def __init__(self, config=None):
        super().__init__()
        self.config = config


@pytest.mark.parametrize("config", [None, {}])
@pytest.mark.parametrize("env", [NeedsDict, NeedsNone, NeedsContext, Positional, "NeedsDict"])
def test_an_empty_config_suits_every_constructor(env, config, monkeypatch):
    spec = gym.envs.registration.EnvSpec("NeedsDict", NeedsDict)
    monkeypatch.setitem(gym.registry, "NeedsDict", spec)
    assert make_envs(env, config, 1).envs[0].unwrapped.n == 3


@pytest.mark.parametrize("config", [None, {}])
def test_no_config_and_an_empty_one_stay_apart_when_resuming(config, tmp_path):
    ppo = trainer(Keeps, env_config=config, num_envs=1, out=tmp_path).learn(1)
    for run in (ppo, maskrl.PPO.resume(tmp_path, Keeps)):
        assert run.foreach_env(lambda env: env.config) == [config]


def test_the_config_is_like_rllibs():
    theirs = pytest.importorskip("ray.rllib.env.env_context").EnvContext({"a": 1}, 0, num_workers=0)
    ours = EnvConfig({"a": 1})
    names = [name for name in dir(theirs) if not name.startswith("_")]
    assert [name for name in names if not hasattr(ours, name)] == []
    seen = []
    for config in (theirs, ours):
        config.set_defaults({"a": 2, "b": 3})
        other = config.copy_with_overrides(worker_index=2).copy_with_overrides(
            {"c": 4}, remote=True
        )
        seen.append([(dict(x), [getattr(x, k) for k in vars(theirs)]) for x in (config, other)])
    assert seen[0] == seen[1]


def lay_out(error):
    raise error


@pytest.mark.parametrize("error", [TypeError, gym.error.Error, maskrl.CheckpointError])
@pytest.mark.parametrize("is_id", [False, True])
def test_a_constructors_error_shows_where_it_arose(error, is_id, monkeypatch):
    def shop(config=None):
        config.get("shelves")
        lay_out(error("no shelves"))

    monkeypatch.setitem(gym.registry, "Shop-v0", gym.envs.registration.EnvSpec("Shop-v0", shop))
    with pytest.raises(maskrl.MaskRLError, match="no shelves") as caught:
        make_envs("Shop-v0" if is_id else shop, None, 1)
    line = inspect.getsourcelines(lay_out)[1] + 1
    assert f"line {line}, in lay_out" in str(caught.value)
    assert "Check env_config" not in str(caught.value)


@pytest.mark.parametrize("command", [["check"], ["train", "--steps", "1", "--out", "run"]])
def test_commands_show_a_constructors_traceback(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "broken_shop.py"
    file.write_text("def shelves():\n    return 1 / 0\n\ndef shop():\n    shelves()\n")
    result = CliRunner().invoke(main, [*command, f"{file}:shop"])
    assert result.exit_code == 1 and "line 2, in shelves" in result.output


@pytest.mark.parametrize(
    ("code", "error"), [("import not_installed", ModuleNotFoundError), ("len(3)", TypeError)]
)
def test_an_error_at_import_is_not_taken_for_a_missing_module(code, error, tmp_path, monkeypatch):
    (tmp_path / "failing_shop.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(error) as caught:
        make_envs("failing_shop:Shop", None, 1)
    assert caught.traceback[-1].path.name == "failing_shop.py"


def test_a_factory_may_refer_to_objects_that_raise_when_probed():
    class Strict(dict):
        __getattr__ = dict.__getitem__

    module = types.ModuleType("strict")
    module.__getattr__ = lambda name: lay_out(ImportError(name))
    sizes = Strict(n=3)
    assert make_envs(lambda: module and Pick(n=sizes.n), None, 2).size == 2


def test_a_refused_first_copy_is_closed_unless_it_is_the_users():
    envs = []

    def make():
        envs.append(Pick())
        envs[-1].action_space = None
        return envs[-1]

    held = make()
    for factory in (make, lambda: held):
        with pytest.raises(maskrl.EnvError, match="action_space"):
            make_envs(factory, None, 1)
    assert [env.closed for env in envs] == [False, True]


def test_spaces_of_the_old_gym_are_named():
    old_space = type("Discrete", (), {"__module__": "gym.spaces.discrete"})()
    single, several = Pick(), Picks()
    single.action_space = several.action_spaces["agent_0"] = old_space
    for env in (single, several):
        with pytest.raises(maskrl.EnvError, match=r"old package gym.*import gymnasium as gym"):
            trainer(env)


@pytest.mark.parametrize(
    "name",
    [
        "multi_agent.rock_paper_scissors:RockPaperScissors",
        "multi_agent.guess_the_number_game:GuessTheNumberGame",
        "simple_corridor:SimpleCorridor",
    ],
)
def test_rllibs_examples_train(name):
    pytest.importorskip("ray.rllib")
    assert trainer(f"ray.rllib.examples.envs.classes.{name}", num_envs=1).learn(1).steps >= 16
    assert not sys.modules["ray"].is_initialized()


def test_rllibs_vector_environment_is_refused_as_such():
    mocks = pytest.importorskip("ray.rllib.examples.envs.classes.mock_env")
    with pytest.raises(maskrl.EnvError, match=r"RLlib VectorEnv.*set num_envs"):
        make_envs(lambda: mocks.VectorizedMockEnv(5, 2), None, None)
