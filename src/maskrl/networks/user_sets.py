"""The user's encoder for an observation with sets. It may return a vector for each row."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from maskrl.errors import SettingsError
from maskrl.networks.items import SetBatch, unpack_sets
from maskrl.networks.user_module import ModuleArgument, UserModule, describe_output
from maskrl.spec.features import as_space
from maskrl.spec.spaces import Keys, assemble, dotted
from maskrl.spec.spec import PolicySpec

_FORMS = (
    "Return a float32 tensor of shape (batch, d), or a dict such as "
    '{"obs.jobs": a tensor of shape (batch, rows, d)}, or the two as a tuple. Keep each d the same '
    "for every batch."
)


class UserSetEncoder(UserModule):
    """The user's encoder, fed with each set as a dict of padded tensors."""

    argument = "encoder"

    _spec: PolicySpec
    _skip: list[Keys]
    _widths: dict[int | None, int] | None = None
    """The width of each output when it was first seen, by set. The vector's key is None."""

    def __init__(self, given: ModuleArgument, spec: PolicySpec) -> None:
        assert spec.sets is not None
        members = spec.sets.members
        by_keys = {leaf.keys: leaf.space for leaf in spec.features.leaves}
        by_keys |= {member.keys: member.space for member in members}
        set_keys = {member.keys for member in members}
        skip = [keys for keys in spec.features.skip if keys not in set_keys]
        # The trial batches need these, and run while the base class is set up.
        vars(self).update(_spec=spec, _skip=skip)
        space = as_space(assemble(spec.observation_space, by_keys.__getitem__, skip))
        super().__init__(given, spec.features, spec.actions.space, observation_space=space)

    def forward(self, inputs: Tensor) -> Tensor:
        assert self._spec.sets is not None
        return self.read_sets(inputs, unpack_sets(self._spec.sets, inputs))[0]

    def read_sets(self, inputs: Tensor, sets: list[SetBatch]) -> tuple[Tensor, dict[int, Tensor]]:
        """Return a vector for each observation, and by the index of a set, one for each row."""
        assert self._spec.sets is not None
        members = self._spec.sets.members
        tensors = self._leaf_tensors(inputs)
        for member, batch in zip(members, sets, strict=True):
            tensors[member.keys] = _as_dict(batch, is_graph=member.edge is not None)
        with self._anchor:
            obs = assemble(self._spec.observation_space, tensors.__getitem__, self._skip)
            output = self.module(obs)

        vector, by_name = output if isinstance(output, tuple) and len(output) == 2 else (output, {})
        if isinstance(vector, Mapping) and not by_name:
            vector, by_name = inputs[:, :0], vector
        indices = {dotted(("obs", *member.keys)): index for index, member in enumerate(members)}
        if not isinstance(by_name, Mapping) or not by_name.keys() <= indices.keys():
            raise SettingsError(
                f"The encoder returned {describe_output(by_name)}, and the sets are "
                f"{list(indices)}. {_FORMS}"
            )
        rows = {indices[name]: vectors for name, vectors in by_name.items()}
        widths: dict[int | None, int] = {None: _width_of(vector, inputs.shape[:1])}
        widths |= {index: _width_of(x, sets[index].exists.shape) for index, x in rows.items()}
        if self._widths is None:
            self._widths = widths
        if self._widths != widths:
            raise SettingsError(f"The encoder's outputs have changed their sizes. {_FORMS}")
        return vector, rows

    def trial_inputs(self, rows: int) -> Tensor:
        return torch.zeros(rows, self._spec.width)

    def _trial_advice(self) -> str:
        return (
            'Each set comes as a dict: "rows" of shape (batch, rows, features), and "exists". A '
            'graph also has "edges", "edge_links" and "edge_exists".'
        )

    def _find_form_of_input(self) -> None:
        self._run_trial_batches()


def _as_dict(batch: SetBatch, is_graph: bool) -> dict[str, Tensor]:
    tensors = {"rows": batch.rows.clone(), "exists": batch.exists > 0}
    if is_graph:
        tensors["edges"] = batch.edges.clone()
        tensors["edge_links"] = batch.links.clone()
        tensors["edge_exists"] = batch.edge_exists > 0
    return tensors


def _width_of(output: Any, leading_shape: torch.Size) -> int:
    is_float = isinstance(output, Tensor) and output.dtype == torch.float32
    if not (is_float and output.shape[:-1] == leading_shape):
        raise SettingsError(
            f"The encoder returned {describe_output(output)}, where {tuple(leading_shape)} "
            f"and then d was expected. {_FORMS}"
        )
    return output.shape[-1]
