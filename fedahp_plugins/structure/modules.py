"""What a module's tensors are."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from fedahp_plugins.codec.layout import Layout, Role, lay_out
from fedahp_plugins.errors import ModelError


def layout_of(model: nn.Module, local_keys: Sequence[str] = ()) -> Layout:
    """The layout of `model`, less the keys that match a pattern in `local_keys`."""
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if nn.parameter.is_lazy(tensor):
            raise ModelError(f"'{name}' has no shape yet. Run the model once to initialise it.")
    return lay_out(state, _role, local_keys)


def _role(_: str, tensor: Tensor) -> Role:
    real_or_complex = tensor.is_floating_point() or tensor.is_complex()
    if isinstance(tensor, nn.Parameter) and real_or_complex:
        return "trained" if tensor.requires_grad else "frozen"
    return "buffer" if real_or_complex and tensor.isfinite().all() else "exact"
