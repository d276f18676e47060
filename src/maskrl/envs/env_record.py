"""What a run writes down about its environment, and when that is enough to reopen it."""

import json
from collections.abc import Mapping
from typing import Any

from maskrl.envs.make import takes_config
from maskrl.envs.registry import is_registered
from maskrl.errors import CheckpointError

EnvConfigArgument = Mapping[str, Any] | None


def record_env(name: str, config: EnvConfigArgument) -> dict[str, Any]:
    """Return the record to save. Its config is None unless JSON gives that back unchanged."""
    try:
        if config is not None and not config:  # A constructor can tell this from no config.
            return {"name": name, "config": {}, "config_given": True}
        original = dict(config or {})
        round_tripped = json.loads(json.dumps(original, allow_nan=False))
        if round_tripped == original:
            return {"name": name, "config": round_tripped}
    except (TypeError, ValueError):
        pass
    return {"name": name, "config": None}


def reopen(
    record: Mapping[str, Any], env: Any, config: EnvConfigArgument, ask: str
) -> tuple[Any, EnvConfigArgument]:
    """Return `env` and `config`, with what is None filled in from the record where that is safe.

    `ask` is the argument or flag by which the user passes the environment, for the message.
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
    return env, record["config"] if record["config"] or record.get("config_given") else None
