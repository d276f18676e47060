"""Copies of a single Gymnasium environment as one stream."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from maskrl.envs.detection import FirstLook
from maskrl.envs.opening import layers
from maskrl.envs.stream import (
    Decisions,
    Ending,
    Seat,
    Stream,
    Watcher,
    read_attribute,
)
from maskrl.errors import EnvError, MaskRLError
from maskrl.spec.spaces import describe


class SingleStream(Stream):
    """Steps the copies in turn. Each episode gets its own seed."""

    def __init__(
        self, envs: list[Any], seeds: Iterator[int], watcher: Watcher, max_steps: int | None = None
    ) -> None:
        super().__init__([Seat(index, env) for index, env in enumerate(envs)], seeds, watcher)
        self._max_steps = max_steps
        self._holders: dict[int, Any] = {}

    def restart(self, on_first_look: Callable[[FirstLook], None] | None = None) -> None:
        for seat in self.seats:
            # Some environments draw their states with `action_space.sample()`.
            seed = next(self._seeds)
            seat.env.action_space.seed(seed)
            seat.env.observation_space.seed(seed + 1)
            obs, info = self._reset(seat, seed)
            if on_first_look is not None and seat.index == 0:
                on_first_look(_first_look(seat.env, obs, info))
            elif on_first_look is not None:
                self._check_same_spaces(seat)
            self._observe(seat, obs, info, self._from_env(seat))

    def decisions(self) -> Decisions:
        return self._all

    def step(self, actions: list[Any]) -> tuple[list[float], list[Ending]]:
        rewards, endings = [], []
        for seat, action in zip(self.seats, actions, strict=True):
            try:
                result = seat.env.step(action)
            except Exception as error:
                error.add_note(f"maskrl: raised by step({action!r}) after {seat.place}.")
                raise
            try:
                obs, reward, terminated, truncated, info = result
                ended = bool(terminated or truncated)
            except (TypeError, ValueError):
                raise EnvError(
                    f"step returned {describe(result)}. Return (observation, reward, terminated, "
                    "truncated, info), with one boolean for each flag."
                ).at(seat.place) from None
            rewards.append(reward := self._pay(seat, reward))
            if self._wants_steps:
                self._tell_step(seat, action, reward, obs, info)
            if ended or seat.length == self._max_steps:
                from_env = partial(self._from_env, seat)
                truncated = truncated or not ended
                endings.append(
                    self._end(seat.index, seat, obs, info, terminated, truncated, from_env)
                )
                obs, info = self._reset(seat, next(self._seeds))
            self._observe(seat, obs, info, self._attribute and self._from_env(seat))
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
        seat.begin(seed)
        try:
            result = seat.env.reset(seed=seed)
        except Exception as error:
            if isinstance(error, TypeError) and "unexpected keyword argument" in str(error):
                raise EnvError(
                    f"{error}. Define it as reset(self, *, seed=None, options=None)."
                ).at(seat.place) from error
            error.add_note(f"maskrl: raised by reset in {seat.place}.")
            raise
        if not (
            isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | None)
        ):
            message = f"reset returned {describe(result)}. Return (observation, info)."
            raise EnvError(message).at(seat.place)
        return result

    def _from_env(self, seat: Seat) -> Any:
        if self._attribute is None:
            return None
        if seat.index not in self._holders:
            self._holders[seat.index] = _holder(seat.env, self._attribute)
        try:
            return read_attribute(self._holders[seat.index], self._attribute)
        except MaskRLError as error:
            raise error.at(seat.place) from None
        except Exception as error:
            error.add_note(f"maskrl: raised by env.{self._attribute} in {seat.place}.")
            raise


def _first_look(env: Any, obs: Any, info: Any) -> FirstLook:
    def read(name: str) -> Any:
        return read_attribute(_holder(env, name), name)

    def has(name: str) -> bool:
        return hasattr(_holder(env, name), name)

    return FirstLook(env.observation_space, env.action_space, obs, info, layers(env), has, read)


def _holder(env: Any, name: str) -> Any:
    """The outermost layer that has the attribute, as a wrapper may narrow the mask."""
    return next((layer for layer in layers(env) if hasattr(layer, name)), env)
