"""`learners=N` against one learner, and when a learner is lost. The learners are real processes."""

import multiprocessing
import os
import signal
import threading
from functools import partial

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from gymnasium import spaces
from torch import nn

import maskrl
from maskrl import rules
from maskrl.cli.main import main
from maskrl.training import trainer as trainer_module
from maskrl.training.data_parallel import make_compute
from maskrl.training.settings import Settings
from maskrl.training.value_scale import set_value_scale
from tests.set_toys import Nearest
from tests.team_toys import Picks
from tests.toys import Fixed, Pick, box, learner_state, same_weights, trainer, weights

pytestmark = pytest.mark.xdist_group("learners")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
QUIET = {"seed": 0, "progress": False}


class Net(nn.Module):
    """Logits and a value, after a frozen layer."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 8).requires_grad_(False)
        self.out = nn.Linear(8, 7)

    def forward(self, x):
        out = self.out(self.frozen(x).tanh())
        return out[:, :6], out[:, 6]


class Mixed(Fixed):
    """Two choices and two numbers, with seeded observations."""

    def __init__(self):
        super().__init__(box(3), spaces.Dict(pick=spaces.MultiDiscrete([4, 4]), spend=box(2)))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return super().reset(seed=seed)


def log():
    rng = np.random.default_rng(0)
    return {
        "obs": rng.normal(size=(400, 3)),
        "action": rng.integers(4, size=400),
        "reward": rng.normal(size=400),
        "done": np.arange(400) % 5 == 4,
    }


def fine_tuning(**arguments):
    first = trainer(Pick, network=Net, hidden=None).learn(1).policy
    return trainer(Pick, init=first, hidden=None, warmup_steps=100, **arguments)


RUNS = {
    "plain": partial(trainer, Pick, rollout_steps=64, minibatch_size=100),
    "pytorch": partial(trainer, Pick, fast=False),
    "two rows for three": partial(trainer, Pick, rollout_steps=1, minibatch_size=2, epochs=1),
    "stopped by its KL": partial(trainer, Pick, target_kl=0.002, lr=0.01),
    "lazy table": partial(trainer, partial(Pick, n=9000), epochs=1, rollout_steps=4),
    "memory": partial(trainer, Pick, memory="lstm", rollout_steps=48, minibatch_size=256),
    "rules": partial(trainer, Mixed, rule=rules.NoRepeat("pick")),
    "sets": partial(trainer, Nearest, epochs=1, **Nearest.settings()),
    "fine-tuning": fine_tuning,
    "team": partial(trainer, partial(Picks, (3, 4)), critic="central", num_envs=4),
    "equilibrium": partial(trainer, "open_spiel/kuhn_poker", equilibrium=True),
    "AlphaZero": partial(
        maskrl.AlphaZero, "open_spiel/tic_tac_toe", simulations=4, rollout_steps=8, **QUIET
    ),
    "DQN": partial(maskrl.DQN, Pick, warmup_steps=0, rollout_steps=32, **QUIET),
    "MARWIL": lambda **arguments: maskrl.MARWIL(log(), **arguments, **QUIET),
    "CQL": lambda **arguments: maskrl.CQL(log(), **arguments, **QUIET),
}


@pytest.fixture(scope="module")
def three_learners():
    compute = make_compute(3, None, "cpu", Settings(), 30)
    yield compute
    compute.close()


@pytest.mark.parametrize("kind", RUNS)
def test_three_learners_make_one_learners_update(kind, three_learners, monkeypatch):
    alone = RUNS[kind]()
    # A process takes seconds to start, so these runs all get the same ones.
    monkeypatch.setattr(
        trainer_module,
        "make_compute",
        lambda count, *rest: three_learners if count else make_compute(count, *rest),
    )
    together = RUNS[kind](learners=3)
    before = alone._group.to_checkpoint()[1]
    alone.learn(1)
    together.learn(1)

    assert_same_to_rounding(before, alone, together)
    assert 0 < together.metrics["exchange_share"] < 1
    for name, value in alone.metrics.items():
        if "second" not in name:
            assert together.metrics[name] == pytest.approx(value, rel=2e-3, abs=1e-5), name


def assert_same_to_rounding(before, alone, together):
    """The two differ by less than a thousandth of how far the update has moved the weights."""
    one, other = (x._group.to_checkpoint()[1] for x in (alone, together))
    names = [name for name in one if "network." in name]
    moved = np.sqrt(sum(((one[k] - before[k]) ** 2).sum() for k in names))
    apart = np.sqrt(sum(((one[k] - other[k]) ** 2).sum() for k in names))
    assert moved > 0 and apart < 1e-3 * moved


def test_the_other_learners_follow_a_layer_that_is_not_trainable(three_learners):
    """Q-learning changes the unit of values in such a layer, after the user's network."""
    model = trainer(Pick, network=Net, hidden=None).policy._model
    inputs = np.random.default_rng(0).normal(size=(900, 6)).astype(np.float32)
    values = model.engine.values(inputs)
    np.testing.assert_allclose(three_learners.values(model, inputs, None), values, atol=1e-6)
    set_value_scale(model, 4.0)
    np.testing.assert_allclose(three_learners.values(model, inputs, None), values / 4, atol=1e-6)


def test_the_other_learners_follow_changes_to_the_users_code(three_learners, monkeypatch):
    gain = [1.0]

    class Scaled(nn.Linear):
        def forward(self, x):
            return gain[0] * super().forward(x)

    encoder = Scaled(6, 4)
    alone = trainer(Pick, encoder=encoder).learn(1)
    monkeypatch.setattr(trainer_module, "make_compute", lambda *_: three_learners)
    together = trainer(Pick, encoder=encoder, learners=3).learn(1)
    before = weights(alone.policy)
    gain[0] = 3.0
    assert_same_to_rounding(before, alone.learn(1), together.learn(1))


def new_children(known):
    return [x for x in multiprocessing.active_children() if x not in known]


@posix_only
@pytest.mark.spawn
def test_a_lost_learner_ends_the_run_with_the_last_whole_update(tmp_path):
    known = multiprocessing.active_children()
    fault = []

    class Strikes(nn.Linear):
        """Applies the fault in the trainer, in the middle of an update."""

        def forward(self, x):
            if fault and torch.is_grad_enabled() and fault.pop() == "now":
                os.kill(new_children(known)[0].pid, how)
            return super().forward(x)

        def __reduce_ex__(self, protocol):
            return nn.Linear, (6, 4), self.__dict__  # The other learner gets a plain layer.

        def __deepcopy__(self, memo):
            other = Strikes(6, 4)
            other.load_state_dict(self.state_dict())
            return other

    settings = {"learners": 2, "learner_timeout": 2, "out": tmp_path, "save_seconds": 1e9}
    with trainer(Pick, encoder=lambda: Strikes(6, 4), **settings) as ppo:
        for how, message in (  # noqa: B007
            (signal.SIGKILL, r"Learner 1 died \(exit code -9\)"),
            (signal.SIGSTOP, "Learner 1 has not answered for 2 seconds"),
        ):
            ppo.learn(1)  # After a loss, this starts a new learner.
            before, state, steps = weights(ppo.policy), learner_state(ppo), ppo.steps
            fault[:] = ["now", "later", "later", "later"]
            with pytest.raises(maskrl.WorkerError, match=message):
                ppo.learn(1)
            assert not new_children(known)
            assert same_weights(before, ppo.policy) and ppo.steps == steps
            assert same_weights(state, learner_state(ppo))

    resumed = maskrl.PPO.resume(tmp_path, Pick, encoder=nn.Linear(6, 4), progress=False)
    assert same_weights(before, resumed.policy) and same_weights(state, learner_state(resumed))


def test_another_learners_error_arrives_with_its_class_and_traceback():
    trainer_pid = os.getpid()

    class FailsElsewhere(nn.Linear):
        def forward(self, x):
            if os.getpid() != trainer_pid and torch.is_grad_enabled():
                raise KeyError("only here")
            return super().forward(x)

    with (
        trainer(Pick, encoder=FailsElsewhere(6, 4), learners=2) as ppo,
        pytest.raises(KeyError, match=r"(?s)Learner 1 raised.*in forward.*only here") as caught,
    ):
        ppo.learn(1)
    assert isinstance(caught.value, maskrl.WorkerError)


def test_code_that_cannot_be_sent_is_refused_before_any_step():
    lock = threading.Lock()

    class Locked(nn.Linear):
        def forward(self, x):
            with lock:
                return super().forward(x)

    def rule(obs, chosen):
        with lock:
            return None

    for env, code in [(Pick, {"encoder": Locked(6, 4)}), (Mixed, {"rule": rule})]:
        with pytest.raises(maskrl.SettingsError, match=r"encoder.* cannot be sent.*lock"):
            trainer(env, learners=2, **code)


def test_the_command_line_shares_updates_and_says_when_that_does_not_pay(tmp_path):
    known = multiprocessing.active_children()
    flags = "--learners 2 --hidden 4 --rollout-steps 1 --epochs 1 --steps 400 --no-progress"
    result = CliRunner().invoke(
        main, ["train", "tests.toys:Pick", *flags.split(), "--out", tmp_path]
    )
    assert result.exit_code == 0, result.output
    assert result.output.count("learners=2 is slower here than one learner") == 1
    assert "exchange_share" in (tmp_path / "metrics.jsonl").read_text()
    assert not new_children(known)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learners": 0}, "learners is 0"),
        ({"learners": 1.5}, "learners is 1.5"),
        ({"learners": 10_000}, "far more than this machine's"),
        ({"learners": 2, "cluster": "ray://127.0.0.1:1"}, "a client from outside"),
        ({"learners": 2, "cluster": 5}, "cluster is 5"),
        ({"cluster": "auto"}, "cluster= has nothing to run"),
        ({"num_learners": 2}, "'learners'"),
    ],
)
def test_what_cannot_work_is_refused_at_once(arguments, message):
    with pytest.raises(maskrl.SettingsError, match=message):
        maskrl.BC(log(), **arguments, **QUIET)
