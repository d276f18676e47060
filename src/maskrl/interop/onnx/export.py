"""`export_onnx`: trace a policy's graph, check it in onnxruntime, and write it."""

import hashlib
import json
import logging
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from io import StringIO
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maskrl import files
from maskrl._version import __version__
from maskrl.errors import CheckpointError, MaskRLError, SettingsError
from maskrl.interop.load import load_player
from maskrl.interop.onnx.check import Feed, check_against_policy, random_feed
from maskrl.interop.onnx.graph import Graph
from maskrl.interop.onnx.inputs import Free, tensor_name
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.spec.labels import Labels
from maskrl.spec.spaces import describe

OPSET = 18
"""The version of ONNX's operator set that the files use."""
_MAX_LETTERS = 40
"""How many letters of a name, at up to four bytes each, go into a file name of 255 bytes."""


@with_torch_defaults
def export_onnx(policy: Any, path: str | PathLike[str]) -> list[Path]:
    """Export a policy to an ONNX file that takes observations and masks, and gives greedy actions.

    The graph includes the normalisation of observations, and takes any batch size. It is run in
    onnxruntime against the policy's own actions before anything is written.

    Args:
        policy: A `Policy` or `Team`, or its folder.
        path: The file. Several policies of a team go to `STEM.NAME.onnx` beside it.

    Returns:
        The files that were written.
    """
    for package in ("onnx", "onnxscript", "onnxruntime"):
        if find_spec(package) is None:
            raise SettingsError(f'Exporting needs {package}: pip install "maskrl[onnx]"')
    policy = load_player(policy)
    path = Path(path).expanduser()
    if not isinstance(policy, Policy | Team):
        raise SettingsError(f"Cannot export {describe(policy)}. Give a Policy, a Team or a folder.")
    if path.exists() and path.suffix != ".onnx":
        raise SettingsError(f"{path} exists, and is no .onnx file. Name one, such as policy.onnx.")
    policies = {name: policy[name] for name in policy} if isinstance(policy, Team) else {"": policy}

    # Build every graph first, so that a rule that none can hold is refused before any tracing.
    graphs: dict[str, Graph] = {}
    for name, member in policies.items():
        with _naming_policy(name):
            graphs[name] = Graph(member)
    if not all(member._model.is_greedy(None) for member in policies.values()):
        warnings.warn(
            "This policy is an equilibrium only if its actions are drawn, and an export takes the "
            "greedy one, which an opponent can exploit. Act with the policy itself.",
            stacklevel=3,
        )

    paths = _paths_for(policies, path) if len(policies) > 1 else dict.fromkeys(policies, path)
    contents: dict[Path, bytes] = {}
    for name, member in policies.items():
        with _naming_policy(name):
            contents[paths[name]] = _serialize(graphs[name], member)
            _run_check(contents[paths[name]], graphs[name], member)

    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for file, content in contents.items():
            files.replace_file(file, content)
    return list(contents)


def _paths_for(names: Iterable[str], path: Path) -> dict[str, Path]:
    """Return a file of its own for each of a team's policies.

    A name is spelt in ASCII. Those that then clash keep their other letters, and those that still
    clash get a digest of the name.
    """
    labels = {name: re.sub(r"[^A-Za-z0-9_-]", "_", name) for name in names}
    for name in _clashing(labels):
        labels[name] = re.sub(r"[^\w-]", "_", name)[:_MAX_LETTERS]
    for name in _clashing(labels):
        labels[name] += "." + hashlib.sha256(ascii(name).encode()).hexdigest()[:8]
    return {name: path.with_name(f"{path.stem}.{x}{path.suffix}") for name, x in labels.items()}


def _clashing(labels: dict[str, str]) -> list[str]:
    """Return the names whose labels are one file on a disk that ignores case and Unicode forms."""
    folded = {
        name: unicodedata.normalize("NFKC", x).upper().casefold() for name, x in labels.items()
    }
    counts = Counter(folded.values())
    return [name for name in labels if counts[folded[name]] > 1]


@contextmanager
def _naming_policy(name: str) -> Iterator[None]:
    """Put a policy's name, if it has one, in front of the errors raised inside."""
    try:
        yield
    except MaskRLError as error:
        place = f"policy {name!r}" if name else ""
        raise error._at(place) from error.__cause__


def _serialize(graph: Graph, policy: Policy) -> bytes:
    """Trace a graph, and return the ONNX file with the spaces and mask axes in its metadata."""
    model = _trace(graph, random_feed(graph, policy, rows=5, rng=np.random.default_rng(0)))
    part_name = graph.spec.actions.part_name
    mask_axes = {name: list(map(part_name, axes)) for name, axes in graph.joint_axes.items()}
    model.metadata_props.add(key="observation_space", value=str(policy.observation_space))
    model.metadata_props.add(key="action_space", value=str(policy.action_space))
    model.metadata_props.add(key="mask_axes", value=json.dumps(mask_axes))
    spec = graph.spec
    named = [(tensor_name(x.keys, "obs"), x.space) for x in spec.features.leaves]
    named += [(tensor_name(x.keys, "action"), x.space) for x in spec.actions.leaves]
    labels = {name: space.labels for name, space in named if isinstance(space, Labels)}
    if labels:
        model.metadata_props.add(key="labels", value=json.dumps(labels))
    model.producer_name = "maskrl"
    model.producer_version = __version__
    for node in model.graph.node:  # The exporter notes stack traces there, with local paths.
        del node.metadata_props[:]
    return model.SerializeToString()


def _run_check(content: bytes, graph: Graph, policy: Policy) -> None:
    """Load an ONNX file in onnxruntime, and hold it to the policy's own actions."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Fatal errors only.
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        check_against_policy(session, graph, policy)
    except MaskRLError:
        raise
    except Exception as error:
        raise _untraceable(error) from error


def _trace(graph: Graph, feed: Feed) -> Any:
    """Return the graph as an ONNX `ModelProto` for any batch size and number of rows."""
    batch = torch.export.Dim("batch")
    free_axes = [
        {axis: torch.export.Dim.DYNAMIC for axis, x in enumerate(shape, 1) if isinstance(x, Free)}
        for shape, _ in graph.inputs.values()
    ]
    try:
        with _silenced():
            program: Any = torch.onnx.export(
                graph,
                tuple(map(torch.from_numpy, feed.values())),
                input_names=list(graph.inputs),
                output_names=graph.output_names,
                dynamic_shapes=(tuple({0: batch, **axes} for axes in free_axes),),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
            return program.model_proto
    except Exception as error:
        raise _untraceable(error) from error


@contextmanager
def _silenced() -> Iterator[None]:
    """Hide logs, warnings and prints. The exporter says much that is no concern of the user's."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(StringIO()),
            redirect_stderr(StringIO()),
        ):
            yield
    finally:
        logging.disable(previous_level)


def _untraceable(error: BaseException) -> CheckpointError:
    """Return the error for a network that could not be traced or run, with the root cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    reason = " ".join(str(error).split())[:300]
    return CheckpointError(
        f"The network cannot be put in a graph for any batch size ({type(error).__name__}: "
        f"{reason}).\nIf your module branches on its input or takes len() of it, use tensor "
        "operations and x.shape[0]."
    )
