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


def episode_chunks(
    items: list[bytes], place: SourceLocation, skipped: ErrorPolicy
) -> Iterator[Chunk]:
    known: dict[str, Space | None] = {}
    for row, item in enumerate(items):
        try:
            state = msgpack.unpackb(item, object_hook=array_of, strict_map_key=False)
            agents = dict(state["agent_episodes"]) if "agent_episodes" in state else {None: state}
            chunks = [
                _chunk(own, state["id_"], agent, place.of(row), known)
                for agent, own in agents.items()
            ]
        except (ValueError, KeyError, TypeError, IndexError, zlib.error) as error:
            skipped.line(f"{place.of(row)}, column item", f"it is no RLlib episode ({error!r})")
        else:
            yield from (chunk for chunk in chunks if chunk is not None)


def _chunk(
    state: dict[str, Any], episode: Any, agent: Any, source: str, known: dict[str, Space | None]
) -> Chunk | None:
    rewards = _items(state["rewards"])
    if not (count := len(rewards)):
        return None
    is_last = np.arange(count) == count - 1
    columns = {
        "eps_id": [episode] * count,
        "agent_id": [state.get("agent_id", agent) if agent is None else agent] * count,
        "t": state["t_started"] + np.arange(count),
        "obs": _items(state["observations"]),
        "actions": _items(state["actions"]),
        "rewards": rewards,
        "infos": _items(state["infos"])[:count],
        "terminateds": is_last & bool(state["is_terminated"]),
        "truncateds": is_last & bool(state["is_truncated"]),
    }
    if logits := (state.get("extra_model_outputs") or {}).get("action_dist_inputs"):
        columns["action_dist_inputs"] = _items(logits)
    own = [state.get(f"_{what}_space") for what in ("observation", "action")]
    for described in own:
        if repr(described) not in known:
            known[repr(described)] = space_of(described)
    declared = Schema(known[repr(own[0])], known[repr(own[1])])
    place = SourceLocation(f"{source}: its episode")
    return Chunk(columns, place, "RLlib Parquet of episodes", declared, state.get("module_id"))


def _items(buffer: dict[str, Any]) -> Any:
    """Without the steps that are repeated from the episode's previous fragment."""
    data, own = buffer["data"], slice(buffer["lookback"], None)
    return trees.take(data, own) if isinstance(data, dict) else data[own]


def array_of(node: dict[Any, Any]) -> Any:
    if b"nd" not in node or b"data" not in node:
        return node
    if (dtype := np.dtype(node[b"type"])).kind not in "biufUS":
        return None  # A pickle, which stays unread.
    array = np.frombuffer(node[b"data"], dtype)
    return array.reshape(node[b"shape"]) if node[b"nd"] else array[0]


def space_of(data: Any) -> Any:
    """None for a kind that is not supported, which is then inferred."""
    match (data or {}).get("space"):
        case "discrete":
            return spaces.Discrete(data["n"], start=data.get("start", 0))
        case "multi-binary":
            return spaces.MultiBinary(data["n"])
        case "multi-discrete":
            return spaces.MultiDiscrete(_npy(data["nvec"]))
        case "box":
            return spaces.Box(
                _npy(data["low"]), _npy(data["high"]), dtype=np.dtype(data["dtype"]).type
            )
        case "dict" if None not in (below := [space_of(x) for x in data["spaces"].values()]):
            return spaces.Dict(list(zip(data["spaces"], below, strict=True)))
        case "tuple" if None not in (below := [space_of(x) for x in data["spaces"]]):
            return spaces.Tuple(below)
    return None


def _npy(text: str) -> np.ndarray:
    inflater = zlib.decompressobj()
    content = inflater.decompress(base64.b64decode(text), safe_pickle.MOST_BYTES)
    if inflater.unconsumed_tail:
        raise DataError("a space's bounds unpack to over 1 GB. Record it again.")
    return np.load(io.BytesIO(content), allow_pickle=False)
