"""RLlib's recorded episodes: a msgpack map for each row of a Parquet file."""

import base64
import io
import zlib
from collections.abc import Iterator
from typing import Any

import msgpack
import numpy as np
from gymnasium import Space, spaces

from maskrl import safe_pickle
from maskrl.data import trees
from maskrl.data.chunk import Chunk, ErrorPolicy, Schema, SourceLocation
from maskrl.errors import DataError

_SpaceCache = dict[str, Space | None]
"""Spaces by the `repr` of their description, which every episode repeats."""


def episode_chunks(
    items: list[bytes], location: SourceLocation, error_policy: ErrorPolicy
) -> Iterator[Chunk]:
    """Yield a chunk for each agent of each episode."""
    space_cache: _SpaceCache = {}
    for row, item in enumerate(items):
        place = location.of(row)
        try:
            chunks = list(_agent_chunks(item, place, space_cache))
        except (ValueError, KeyError, TypeError, IndexError, zlib.error) as error:
            error_policy.skip_record(f"{place}, column item", f"it is no RLlib episode ({error!r})")
        else:
            yield from chunks


def decode_msgpack(content: bytes) -> Any:
    """Decode RLlib's msgpack, with its arrays. No pickle in it is read."""
    return msgpack.unpackb(content, object_hook=_decode_array, strict_map_key=False)


def _decode_array(node: dict[Any, Any]) -> Any:
    """Decode a map in which msgpack-numpy has put an array. Other maps pass through."""
    if b"nd" not in node or b"data" not in node:
        return node
    dtype = np.dtype(node[b"type"])
    if dtype.kind not in "biufUS":
        return None  # A pickle, which stays unread.
    array = np.frombuffer(node[b"data"], dtype)
    return array.reshape(node[b"shape"]) if node[b"nd"] else array[0]


def decode_space(data: Any) -> Any:
    """Make a space from RLlib's description of it, or return None if it is not supported."""
    match (data or {}).get("space"):
        case "discrete":
            return spaces.Discrete(data["n"], start=data.get("start", 0))
        case "multi-binary":
            return spaces.MultiBinary(data["n"])
        case "multi-discrete":
            return spaces.MultiDiscrete(decode_npy(data["nvec"]))
        case "box":
            low = decode_npy(data["low"])
            high = decode_npy(data["high"])
            return spaces.Box(low, high, dtype=np.dtype(data["dtype"]).type)
        case "dict":
            by_key = {key: decode_space(child) for key, child in data["spaces"].items()}
            return None if None in by_key.values() else spaces.Dict(list(by_key.items()))
        case "tuple":
            members = [decode_space(child) for child in data["spaces"]]
            return None if None in members else spaces.Tuple(members)
    return None


def _agent_chunks(item: bytes, place: str, space_cache: _SpaceCache) -> Iterator[Chunk]:
    """Yield a chunk for each agent that has steps in one episode."""
    episode = decode_msgpack(item)
    states = dict(episode["agent_episodes"]) if "agent_episodes" in episode else {None: episode}
    for agent, state in states.items():
        columns = _columns(state, episode["id_"], agent)
        if columns is None:
            continue
        yield Chunk(
            columns=columns,
            location=SourceLocation(f"{place}: its episode"),
            format="RLlib Parquet of episodes",
            schema=Schema(
                observation_space=_cached_space(state.get("_observation_space"), space_cache),
                action_space=_cached_space(state.get("_action_space"), space_cache),
            ),
            policy=state.get("module_id"),
            is_rllib=True,
        )


def _columns(state: dict[str, Any], episode_id: Any, agent: Any) -> dict[str, Any] | None:
    """Return the columns of one agent's episode, or None if it has no steps."""
    rewards = _without_lookback(state["rewards"])
    count = len(rewards)
    if not count:
        return None
    if agent is None:
        agent = state.get("agent_id")
    is_last = np.arange(count) == count - 1
    columns = {
        "eps_id": [episode_id] * count,
        "agent_id": [agent] * count,
        "t": state["t_started"] + np.arange(count),
        "obs": _without_lookback(state["observations"]),
        "actions": _without_lookback(state["actions"]),
        "rewards": rewards,
        "infos": _without_lookback(state["infos"])[:count],
        "terminateds": is_last & bool(state["is_terminated"]),
        "truncateds": is_last & bool(state["is_truncated"]),
    }
    outputs = state.get("extra_model_outputs") or {}
    for name in ("action_dist_inputs", "action_logp"):
        if outputs.get(name):
            columns[name] = _without_lookback(outputs[name])
    return columns


def _without_lookback(buffer: dict[str, Any]) -> Any:
    """Return a buffer's steps, less those repeated from the episode's previous fragment."""
    data = buffer["data"]
    new_steps = slice(buffer["lookback"], None)
    return trees.take(data, new_steps) if isinstance(data, dict) else data[new_steps]


def _cached_space(description: Any, cache: _SpaceCache) -> Space | None:
    key = repr(description)
    if key not in cache:
        cache[key] = decode_space(description)
    return cache[key]


def decode_npy(text: str) -> np.ndarray:
    """Decode an array that is stored as base64 of a zlib stream of a .npy file."""
    inflater = zlib.decompressobj()
    content = inflater.decompress(base64.b64decode(text), safe_pickle.MOST_BYTES)
    if inflater.unconsumed_tail:
        raise DataError("a space's bounds unpack to over 1 GB. Record it again.")
    return np.load(io.BytesIO(content), allow_pickle=False)
