"""What a run writes down about its environment, and when that is enough to reopen it."""

import json
from collections.abc import Mapping
from typing import Any

from maskrl.envs.make import takes_config
from maskrl.envs.registry import is_registered
from maskrl.errors import CheckpointError

EnvConfigArgument = Mapping[str, Any] | None


def record_env(name: str, config: EnvConfigArgument) -> dict[str, Any]:
    """A config is kept only if JSON gives it back unchanged."""
    try:
        kept = json.loads(json.dumps(dict(config or {}), allow_nan=False))
        is_whole = bool(kept == dict(config or {}))
    except (TypeError, ValueError):
        is_whole = False
    return {"name": name, "config": kept if is_whole else None}


def reopen(
    record: Mapping[str, Any], env: Any, config: EnvConfigArgument, ask: str
) -> tuple[Any, EnvConfigArgument]:
    """(env, env_config): those given, with the record filling in what it safely can.

    `ask` is how the user passes the environment.
    """
    if env is None:
        if not is_registered(record["name"]):
            raise CheckpointError(
                f"This run was made with {record['name']}, which is not a registered id. Opening "
                f"it would run code, so that is not done unasked. Pass it as {ask}."
            )
        env = record["name"]
    if config is not None or not takes_config(env):
        return env, config
    if record["config"] is None:
        raise CheckpointError(
            "This run was made with an env_config that JSON cannot hold. Pass env_config again."
        )
    return env, record["config"]
