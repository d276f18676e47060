"""`ServedPlayer`: the latest sound checkpoint in a folder."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from gymnasium import Space

from maskrl.errors import say
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team, group_of

_SECONDS_BETWEEN_LOOKS = 1.0


class ServedPlayer:
    """A policy or team that a newer one replaces in one assignment, once that is ready to act.

    Attributes:
        fault: Why the newest checkpoint is not the one served, if it is not.
    """

    def __init__(self, path: Path, load: Callable[[], Policy | Team]) -> None:
        self._file = path / "policy.json" if (path / "policy.json").exists() else path
        self._load = load
        self._seen = self._stamp()
        self.fault: str | None = None
        self._replace()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Look for newer checkpoints in the background."""
        is_over = threading.Event()

        def watch() -> None:
            while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
                self.reload_if_changed()

        threading.Thread(target=watch, name="maskrl reload", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def reload_if_changed(self) -> None:
        """A checkpoint that has failed is tried again each time, since it may be half copied."""
        stamp = self._stamp()
        if stamp == self._seen and self.fault is None:
            return
        earlier_spaces = _spaces_of(self.player)
        try:
            self._replace()
        except Exception as error:
            if str(error) != self.fault:
                say(f"the earlier checkpoint goes on serving, since the new one fails: {error}")
            self.fault = str(error)
        else:
            self._seen = stamp
            self.fault = None
            say("serving a newer checkpoint.")
            if _spaces_of(self.player) != earlier_spaces:
                say("warning: its spaces differ, so earlier requests may no longer fit.")

    def _replace(self) -> None:
        player = self._load()
        for policy in group_of(player).policies().values():
            policy._model.warm_up()
        self.player = player
        self.loaded_at = datetime.now(UTC).isoformat(timespec="seconds")

    def _stamp(self) -> tuple[int, int, int] | None:
        try:
            status = self._file.stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size, status.st_ino


def _spaces_of(player: Policy | Team) -> dict[str, tuple[Space, Space]]:
    policies = group_of(player).policies()
    return {name: (x.observation_space, x.action_space) for name, x in policies.items()}
