"""`export_onnx`."""

import json
import logging
import re
import warnings
from contextlib import redirect_stderr, redirect_stdout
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
from maskrl.interop.onnx.check import check, made_up
from maskrl.interop.onnx.graph import Graph
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.spec.spaces import describe

OPSET = 18


def export_onnx(policy: Any, path: str | PathLike[str]) -> list[Path]:
    """Write one file with the normalisation, the masks and the greedy choice, for any batch size.

    The graph is run in onnxruntime against the policy's own actions before anything is written.

    Args:
        policy: A `Policy` or `Team`, or its folder.
        path: The file. Several policies of a team go to `STEM.NAME.onnx` beside it.

    Returns:
        The files that were written.
    """
    for package in ("onnx", "onnxscript", "onnxruntime"):
        if find_spec(package) is None:
            raise SettingsError(f'Exporting needs {package}: pip install "maskrl[onnx]"')
    policy, path = load_player(policy), Path(path).expanduser()
    if not isinstance(policy, Policy | Team):
        raise SettingsError(f"Cannot export {describe(policy)}. Give a Policy, a Team or a folder.")
    if path.exists() and path.suffix != ".onnx":
        raise SettingsError(f"{path} exists, and is no .onnx file. Name one, such as policy.onnx.")
    policies = {name: policy[name] for name in policy} if isinstance(policy, Team) else {"": policy}
    contents: dict[Path, bytes] = {}
    for name, own in policies.items():
        file = path
        if len(policies) > 1:
            file = path.with_name(
                f"{path.stem}.{re.sub(r'[^A-Za-z0-9_-]', '_', name)}{path.suffix}"
            )
        try:
            if file in contents:
                raise SettingsError(f"{file} is taken by another. Export team[name] by itself.")
            contents[file] = _checked_model(own)
        except MaskRLError as error:
            raise error._at(name and f"policy {name!r}") from error.__cause__
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for file, content in contents.items():
            files.replace_file(file, content)
    return list(contents)


def _checked_model(policy: Policy) -> bytes:
    import onnxruntime

    graph = Graph(policy)
    model = _traced(graph, made_up(graph, policy, 5, np.random.default_rng(0)))
    actions = graph.spec.actions
    notes = {
        "observation_space": str(policy.observation_space),
        "action_space": str(policy.action_space),
        "mask_axes": json.dumps(
            {k: [*map(actions.part_name, x)] for k, x in graph.table_axes.items()}
        ),
    }
    for key, value in notes.items():
        model.metadata_props.add(key=key, value=value)
    model.producer_name, model.producer_version = "maskrl", __version__
    for node in model.graph.node:  # The exporter notes stack traces there, with local paths.
        del node.metadata_props[:]
    content = model.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        check(
            onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"]), graph, policy
        )
    except MaskRLError:
        raise
    except Exception as error:
        raise _untraceable(error) from error
    return content


def _traced(graph: Graph, feed: dict[str, np.ndarray]) -> Any:
    """The exporter logs and warns about much that is no concern of the user's."""
    batch, before = torch.export.Dim("batch"), logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(StringIO()),
            redirect_stderr(StringIO()),
        ):
            program: Any = torch.onnx.export(
                graph,
                tuple(map(torch.from_numpy, feed.values())),
                input_names=list(graph.ports),
                output_names=graph.output_names,
                dynamic_shapes=(tuple({0: batch} for _ in feed),),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
            return program.model_proto
    except Exception as error:
        raise _untraceable(error) from error
    finally:
        logging.disable(before)


def _untraceable(error: BaseException) -> CheckpointError:
    while error.__cause__ is not None:
        error = error.__cause__
    reason = " ".join(str(error).split())[:300]
    return CheckpointError(
        f"The network cannot be put in a graph for any batch size ({type(error).__name__}: "
        f"{reason}).\nIf the encoder branches on its input or takes len() of it, use tensor "
        "operations and x.shape[0]."
    )
