"""`SavedRun`: a run's checkpoint as `resume` reads it."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from maskrl.envs.env_record import EnvConfigArgument, reopen
from maskrl.errors import CheckpointError, SettingsError
from maskrl.policy import checkpoint
from maskrl.policy.checkpoint import StateDict, strip_prefix
from maskrl.policy.group import SINGLE_AGENT
from maskrl.policy.policy import Policy
from maskrl.policy.restore import UserCode, restore
from maskrl.policy.team import Team, group_of
from maskrl.training.run_folder import BEST, RunFolder
from maskrl.training.settings import Settings

AnySettings = TypeVar("AnySettings", bound=Settings)


class SavedRun:
    """The document and arrays that a trainer has left in a folder."""

    def __init__(self, path: str | PathLike[str], algorithm: str) -> None:
        """Read the run, and refuse that of another algorithm."""
        self.path = Path(path).expanduser()
        self.document, self.arrays = checkpoint.read(self.path, "run")
        with self.reading():
            self._check_algorithm(algorithm)
            self.seed: int = self.document["seed"]
            self.counters: dict[str, float] = dict(self.document["counts"])
            self.steps = int(self.counters["steps"])
            self._id: str = self.document["id"]
        self._policy = self._read_policy()

    def reading(self) -> AbstractContextManager[None]:
        """Report whatever goes wrong while making sense of the run as damage to it."""
        return checkpoint.reporting_damage(self.path, "run")

    def settings(
        self, parse: Callable[[Mapping[str, Any]], AnySettings], changes: Mapping[str, Any]
    ) -> AnySettings:
        """Return the run's settings with the user's changes, refusing those that cannot be made."""
        changes = dict(changes)
        if changes.pop("seed", self.seed) != self.seed:
            raise SettingsError(f"A resumed run keeps its seed, {self.seed}. Leave seed out.")
        with self.reading():
            saved = {**self.document["settings"], "overwrite": False}
            before = parse(saved)
            schedule_is_over = self.steps >= (before.total_steps or math.inf)
            if schedule_is_over and "total_steps" not in changes:
                # A first value that is given now would never come into force.
                scheduled = changes.keys() & before.scheduled(self.steps).keys()
                changes = {f"final_{name}": changes[name] for name in scheduled} | changes
            after = parse(saved | changes)
            for name, policy in self._learning_policies().items():
                _check_same_networks(before.for_policy(name), after.for_policy(name), policy)
        return after

    def env(
        self, key: str, given: Any, config: EnvConfigArgument, how_to_pass: str
    ) -> tuple[Any, EnvConfigArgument]:
        """Return the environment that is recorded under `key` and its config, unless others are."""
        with self.reading():
            record = self.document[key]
            return (given, config) if record is None else reopen(record, given, config, how_to_pass)

    def check_opponent(self, eval_opponent: Any) -> None:
        if self.document.get("eval_opponent") and eval_opponent is None:
            raise SettingsError(
                "This run was evaluated against an opponent that it does not hold. Pass "
                'eval_opponent= or --eval-opponent again, or "random".'
            )

    def policy(self, code: UserCode, fast: bool) -> Policy | Team:
        with self.reading():
            return restore(*self._policy, code, fast)

    def best_policy(self, like: Policy | Team) -> Policy | Team | None:
        """Return the run's best policy so far, if it has one, as a copy of `like`."""
        if not (self.path / BEST / "policy.json").exists():
            return None
        best = copy.deepcopy(like)
        with self.reading():
            group_of(best).load_weights(*checkpoint.read(self.path / BEST, "policy"))
        return best

    def folder(self, out: str | PathLike[str] | None, overwrite: bool) -> RunFolder:
        """Return the folder to go on in: `out` if that is another one, or else the run's own."""
        if out is not None and Path(out).expanduser().resolve() != self.path.resolve():
            return RunFolder(Path(out), overwrite)
        return RunFolder(self.path, overwrite, self._id)

    def _check_algorithm(self, wanted: str) -> None:
        algorithm = self.document["algorithm"]
        if algorithm != wanted:
            raise CheckpointError(
                f"This is a run of {algorithm}. Start from its policy with init= or --init, or "
                f"continue it with {algorithm}.resume."
            )

    def _read_policy(self) -> tuple[Mapping[str, Any], StateDict]:
        """Return the description and the arrays of the run's policy.

        In format 1, a run of MARWIL has no weights but those of the policy beside it.
        """
        if self.document["format"] == 1 and self.document["algorithm"] == "MARWIL":
            return checkpoint.read(self.path, "policy")
        with self.reading():
            return self.document["policy"], strip_prefix("policy", self.arrays)

    def _learning_policies(self) -> dict[str, Mapping[str, Any]]:
        """Return the description of each policy that is not frozen."""
        description, _ = self._policy
        if "team" not in description:
            return {SINGLE_AGENT: description}
        return {
            entry["name"]: entry["policy"]
            for entry in description["team"]
            if "policy" in entry and not entry.get("frozen")
        }


def _check_same_networks(before: Settings, after: Settings, policy: Mapping[str, Any]) -> None:
    """Refuse a change of a setting that the weights depend on.

    One that was left to its default may be given as the value that it came to.
    """
    came_to = {
        "hidden": tuple(policy["network"]["hidden"]),
        "decoder_size": policy["network"]["decoder_size"],
        "share_encoder": policy["network"]["share_encoder"],
        "mask_as_input": policy["spec"]["mask_as_input"],
    }
    for name in before.names_with("fixed_on_resume"):
        in_effect = came_to.get(name, getattr(before, name))
        if getattr(after, name) not in (getattr(before, name), in_effect):
            raise SettingsError(
                f"{name} cannot change in a resumed run, whose weights depend on it. It was "
                f"{in_effect!r}. Leave it out, or start a new run."
            )
