import numpy as np
import pytest
from click.testing import CliRunner

import maskrl
from maskrl.cli.main import main
from tests.team_toys import Picks
from tests.toys import Fixed, Pick, box, trainer


class Fragile(Pick):
    """Fails after an action that depends on the whole episode so far."""

    def __init__(self, how="raise", index=0):
        super().__init__(length=30, truncate=True)
        self.how, self.index = how, index

    def reset(self, **keywords):
        self.total = 0
        return super().reset(**keywords)

    def step(self, action):
        obs, *rest = super().step(action)
        self.total += action
        if self.index == 3 and (self.t == 30 if self.how == "last" else self.total > 40):
            if self.how == "raise":
                raise KeyError(f"total {self.total} at {self.t}")
            obs["x"][self.total % 6] = np.nan
        return obs, *rest


class Scaling(Fixed):
    def __init__(self):
        super().__init__(box(1), box(1))

    def step(self, action):
        action *= 10
        raise KeyError(f"got {action}")


class FragileTeam(Picks):
    def step(self, actions):
        if self.t == 3 and len(set(actions.values())) == 1:
            raise KeyError(f"all chose {actions}, and {self.best} were best")
        return super().step(actions)


@pytest.mark.parametrize(
    ("env", "config", "workers"),
    [
        *((Fragile, {"how": how}, 0) for how in ("raise", "nan", "last")),
        (Fragile, {}, 2),
        (FragileTeam, {}, 0),
        (Scaling, {}, 0),
    ],
)
def test_an_error_in_training_is_replayed(env, config, workers, tmp_path):
    name = f"{__name__}:{env.__name__}"
    with (
        trainer(env, env_config=config, workers=workers, out=tmp_path) as ppo,
        pytest.raises((KeyError, maskrl.NonFiniteError)) as first,
    ):
        ppo.learn(5000)
    assert f"maskrl replay {tmp_path / 'failure.json'} --env {name}" in "".join(
        first.value.__notes__
    )
    again = CliRunner().invoke(main, ["replay", str(tmp_path), "--env", name])
    if isinstance(first.value, KeyError):
        assert type(again.exception) is KeyError and str(again.exception) in str(first.value)
    else:
        assert str(first.value).partition("(")[2] in again.stderr


def test_a_replay_says_if_the_error_stays_away(tmp_path):
    with pytest.raises(KeyError):
        trainer(FragileTeam, out=tmp_path).learn(5000)
    again = CliRunner().invoke(main, ["replay", str(tmp_path), "--env", "tests.team_toys:Picks"])
    assert "did not bring the error back" in again.stderr
