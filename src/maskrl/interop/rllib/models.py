"""One RLlib policy's weights: a module of the new stack, or a model of the old."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
from gymnasium import Space, spaces

from maskrl.data.formats import rllib_episodes
from maskrl.errors import say
from maskrl.interop.mlp_import import NO_LIMIT, Perceptron, Weights, is_whole_box
from maskrl.interop.pickle_access import fields_of, loads, name_of, reading, space_of, unfaithful
from maskrl.policy.policy import Policy
from maskrl.safe_pickle import plain_value
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spaces import Keys, leaves
from maskrl.spec.spec import PolicySpec

MADE_WITH = "class_and_ctor_args.pkl"
_DEFAULT_MODULE = re.compile(
    r"ray\.rllib\.algorithms\.[\w.]+\.(Default)?(A?PPO|IMPALA|BC|MARWIL)TorchRLModule"
)
_MASKING = re.compile(
    r"ray\.rllib\.examples\.[\w.]+\.(ActionMaskingTorchRLModule|TorchActionMaskModel)"
)
_CATALOG = re.compile(r"None|ray\.rllib\.algorithms\.[\w.]+Catalog")
_OLD_CONNECTORS = {
    *("ObsPreprocessor", "StateBuffer", "ViewRequirementAgent", "ClipRewardAgent"),
    *("ConvertToNumpy", "NormalizeActions", "ClipActions", "ImmutableActions"),
}


class ConnectorConfig(NamedTuple):
    """What the algorithm's connectors do."""

    rescales_actions: bool | None = None
    """None for a module that was saved by itself."""
    unflattened: Space | None = None
    """The environment's observation space, if a connector flattens it."""


def pickled(file: Path) -> Any:
    with reading(file, "one of RLlib's pickles"):
        return loads(file.read_bytes())


def new_stack(folder: Path, surroundings: ConnectorConfig) -> Policy:
    made = pickled(folder / MADE_WITH)
    kind, keywords = name_of(made["class"]), made["ctor_args_and_kwargs"][1]
    is_masked = bool(_MASKING.fullmatch(kind))
    if not (is_masked or _DEFAULT_MODULE.fullmatch(kind)):
        raise unfaithful(f"the module {kind}")
    if not _CATALOG.fullmatch(catalog := name_of(keywords.get("catalog_class"))):
        raise unfaithful(f"the catalog {catalog}")
    config = fields_of(keywords["model_config"])
    _check_feed_forward(config)
    observations = surroundings.unflattened or space_of(keywords["observation_space"])
    spec = _spec(observations, space_of(keywords["action_space"]), is_masked)

    weights = Weights(_module_state(folder))
    limits = {x: weights.left.pop(x) for x in list(weights.left) if x.endswith("clip_param_const")}
    inner, last = (
        config.get("fcnet_activation", "tanh"),
        config.get("head_fcnet_activation", "relu"),
    )
    shared = weights.layers("encoder.encoder.net.mlp", inner) + weights.layers(
        "_encoder.net.mlp", inner
    )
    actor, critic = (
        weights.layers(f"encoder.{x}_encoder.net.mlp", inner) for x in ("actor", "critic")
    )
    pi = weights.layers("pi.net.mlp", last) + weights.layers("_pi_head.net.mlp", last)
    vf = weights.layers("vf.net.mlp", last)
    log_std = weights.left.pop("pi.log_std", weights.left.pop("_pi_head.log_std", None))
    weights.check_all_used()
    limit = NO_LIMIT
    if limits and isinstance(spec.actions.space, spaces.Box):
        limit = min(float(config.get("log_std_clip_param", 20)), NO_LIMIT)
    if surroundings.rescales_actions is None and spec.actions.continuous_count:
        say("a lone module does not tell normalize_actions, so RLlib's default, True, is taken.")
    return Perceptron(
        spec,
        *_orders(spec),
        (actor or shared) + pi,
        vf and (critic or shared) + vf,
        None if log_std is None else log_std.clip(-limit, limit),
        limit,
        surroundings.rescales_actions is not False,
    ).policy()


def old_stack(folder: Path) -> Policy:
    state = pickled(folder / "policy_state.pkl")
    described = state["policy_spec"]
    config = fields_of(described["config"])
    model = config["model"]
    is_masking = bool(_MASKING.fullmatch(name_of(model.get("custom_model"))))
    for name in ("custom_model", "custom_action_dist", "custom_preprocessor"):
        if model.get(name) and not (is_masking and name == "custom_model"):
            raise unfaithful(f"the {name} {name_of(model[name])}")
    if not re.fullmatch(
        r"(A?PPO|IMPALA|Impala|MARWIL|BC|A[23]C|PG)TorchPolicy", name_of(described["policy_class"])
    ):
        raise unfaithful(f"the policy class {name_of(described['policy_class'])}")
    if (own := name_of(config.get("observation_filter", "NoFilter"))) != "NoFilter":
        raise unfaithful(f"the observation filter {own}")
    for _, connectors in (state.get("connector_configs") or {}).values():
        for name in {name.removesuffix("Connector") for name, _ in connectors} - _OLD_CONNECTORS:
            raise unfaithful(f"the connector {name}")
    _check_feed_forward(model)
    is_masked = is_masking and not model["custom_model_config"].get("no_masking")
    if is_masking and not is_masked:
        raise unfaithful("no_masking")
    observations, actions = (_old_space(described[f"{x}_space"]) for x in ("observation", "action"))
    spec = _spec(observations, actions, is_masked)

    weights, prefix = Weights(plain_value(state["weights"])), "internal_model." * is_masking
    activation = model.get(
        "fcnet_activation" if model.get("fcnet_hiddens") else "post_fcnet_activation"
    )
    if any(name.startswith(("flatten", "one_hot", "post_fc_stack")) for name in weights.left):
        raise unfaithful("the old stack's ComplexInputNetwork")
    # RLlib's preprocessor takes anything of this shape for an Atari's memory.
    as_ram = [
        keys
        for keys, leaf in leaves(observations, "obs")
        if leaf.shape == (128,) and not config.get("_disable_preprocessor_api")
    ]
    if is_masked and ("action_mask",) in as_ram:
        raise unfaithful("a mask of 128, which the old stack's preprocessor rescales")
    trunk = weights.layers(f"{prefix}_hidden_layers", activation)
    own_trunk = weights.layers(f"{prefix}_value_branch_separate", activation)
    perceptron = Perceptron(
        spec,
        *_orders(spec),
        trunk + weights.layers(f"{prefix}_logits"),
        (own_trunk or trunk) + weights.layers(f"{prefix}_value_branch"),
        weights.left.pop(f"{prefix}_append_free_log_std.log_std", None),
        is_rescaled=bool(config.get("normalize_actions", True)),
        as_ram=as_ram,
    )
    weights.check_all_used()
    return perceptron.policy()


def _check_feed_forward(config: dict[str, Any]) -> None:
    for name in ("use_lstm", "use_attention", "no_final_linear"):
        if config.get(name):
            raise unfaithful(name)


def _spec(observations: Space, actions: Space, is_masked: bool) -> PolicySpec:
    if any(is_whole_box(leaf) for _, leaf in leaves(actions, "action")):
        raise unfaithful("a Box of whole numbers as an action")
    source = MaskSource("obs", ("action_mask",)) if is_masked else MaskSource("absent")
    spec = PolicySpec(observations, actions, source)
    if is_masked and [leaf.keys for leaf in spec.features.leaves] != [("observations",)]:
        raise unfaithful('other keys than "observations" and "action_mask"')
    return spec


def _orders(spec: PolicySpec) -> tuple[list[Keys], list[Keys]]:
    """RLlib flattens Dicts in the order of their sorted keys."""
    return sorted(x.keys for x in spec.features.leaves), sorted(x.keys for x in spec.actions.leaves)


def _old_space(described: dict[str, Any]) -> Space:
    inner = described.get("original_space", described)["space"]
    if (space := rllib_episodes.space_of(plain_value(inner))) is None:
        raise unfaithful(f"a space of the kind {inner['space']}")
    return space


def _module_state(folder: Path) -> dict[str, Any]:
    if (file := folder / "module_state.msgpack").is_file():
        with reading(file, "RLlib's msgpack"):
            return msgpack.unpackb(file.read_bytes(), object_hook=rllib_episodes.array_of)
    older = folder / "module_state.pt"  # A pickle too.
    return plain_value(pickled(older if older.is_file() else folder / "module_state.pkl"))
