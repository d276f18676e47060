"""Copies of a single Gymnasium environment as one stream."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from maskrl.envs.detection import FirstLook
from maskrl.envs.old_gym import with_info, with_truncation
from maskrl.envs.opening import holder_of, layers
from maskrl.envs.reader import LONGEST_TRAIL, Decisions, Seat, kept, read_attribute, seeded_reset
from maskrl.envs.stream import Ending, Stream, Watcher
from maskrl.errors import EnvError, MaskRLError
from maskrl.spec.spaces import describe


class SingleStream(Stream):
    """Steps the copies in turn. Each episode gets its own seed."""

    def __init__(
        self, envs: list[Any], seeds: Iterator[int], watcher: Watcher, max_steps: int | None = None
    ) -> None:
        super().__init__([Seat(index, env) for index, env in enumerate(envs)], seeds, watcher)
        self._max_steps = max_steps
        self._holders: dict[tuple[int, str], Any] = {}

    def restart(self, on_first_look: Callable[[FirstLook], None] | None = None) -> None:
        for seat in self.seats:
            # Some environments draw their states with `action_space.sample()`.
            seed = next(self._seeds)
            seat.env.action_space.seed(seed)
            seat.env.observation_space.seed(seed + 1)
            obs, info = self._reset(seat, seed)
            if on_first_look is not None and seat.index == 0:
                on_first_look(self._first_look(obs, info))
            elif on_first_look is not None:
                self._check_same_spaces(seat)
            self._observe(seat, obs, info, seat.index)

    def decisions(self) -> Decisions:
        return self._all

    def step(self, actions: list[Any]) -> tuple[list[float], list[Ending]]:
        rewards, endings = [], []
        for seat, action in zip(self.seats, actions, strict=True):
            if seat.length < LONGEST_TRAIL:
                seat.trail.append(action if type(action) is int else kept(action))
            try:
                result = seat.env.step(action)
            except Exception as error:
                error.add_note(f"maskrl: raised by step({action!r}) after {seat.place}.")
                raise
            try:
                obs, reward, terminated, truncated, info = (
                    result if len(result) == 5 else with_truncation(result)
                )
                ended = bool(terminated or truncated)
            except (TypeError, ValueError):
                raise EnvError(
                    "step must return (observation, reward, terminated, truncated, info), where "
                    "terminated and truncated are one boolean each, but it returned "
                    f"{[describe(x) for x in result] if isinstance(result, tuple) else result}."
                )._at(seat.place) from None
            rewards.append(reward := self._pay(seat, reward))
            if self._wants_steps:
                self._tell_step(seat, action, reward, obs, info)
            if ended or seat.length == self._max_steps:
                truncated = truncated or not ended
                endings.append(self._end(seat.index, seat, obs, info, terminated, truncated))
                obs, info = self._reset(seat, next(self._seeds))
            self._observe(seat, obs, info, seat.index)
        return rewards, endings

    def _check_same_spaces(self, seat: Seat) -> None:
        try:
            self.spec.check_fits(seat.env.observation_space, seat.env.action_space)
        except MaskRLError as error:
            raise EnvError(
                f"Environment {seat.index} has the spaces {seat.env.observation_space} and "
                f"{seat.env.action_space}, unlike environment 0. Give every copy the same spaces."
            ) from error

    def _reset(self, seat: Seat, seed: int) -> tuple[Any, Any]:
        result = seeded_reset(seat, seed)
        if (pair := with_info(result, seat.env.observation_space)) is None:
            message = f"reset returned {describe(result)}. Return (observation, info)."
            raise EnvError(message)._at(seat.place)
        return pair

    def _attribute_of(self, seat: Seat, name: str) -> Any:
        if (holder := self._holders.get((seat.index, name))) is None:
            holder = self._holders[seat.index, name] = holder_of(seat.env, name)
        return read_attribute(holder, name)

    def _first_look(self, obs: Any, info: Any) -> FirstLook:
        env = self.seats[0].env
        return FirstLook(
            env.observation_space,
            env.action_space,
            obs,
            info,
            find_layers=lambda: layers(env),
            has=lambda name: holder_of(env, name) is not None,
            attribute=partial(self._attribute_of, self.seats[0]),
        )
