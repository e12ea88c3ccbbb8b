"""Save a model so that it can be used without this library."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from fedahp_plugins.errors import ModelError
from fedahp_plugins.files import PathLike, replacing
from fedahp_plugins.structure.copies import copy_model
from fedahp_plugins.structure.inputs import brief


def export_model(model: nn.Module, example_inputs: Any, directory: PathLike) -> None:
    """Write `model.safetensors` for `load_state_dict`, and `model.pt2` for `torch.export.load`.

    The program runs in eval mode on the CPU, and takes any batch size if the model does.
    """
    state = {name: t.detach().cpu().contiguous().clone() for name, t in model.state_dict().items()}
    with replacing(Path(directory, "model.safetensors")) as partial:
        save_file(state, partial)
    program_path = Path(directory, "model.pt2")
    try:
        plain = copy_model(model).cpu().eval()
        for parameter in plain.parameters():  # the archive cannot hold channels_last
            parameter.data = parameter.data.contiguous()
        program = _program(plain, example_inputs)
    except Exception as error:  # the user's forward can raise anything
        program_path.unlink(missing_ok=True)  # an older one would not match the new weights
        raise ModelError(
            f"The weights are saved in {directory}, but torch.export cannot trace this model "
            f"({brief(error)}). Load them with fedahp_plugins.load_state_dict."
        ) from error
    program.example_inputs = None  # they may be someone's data
    with replacing(program_path) as partial:
        torch.export.save(program, partial)


def _program(model: nn.Module, inputs: Any) -> torch.export.ExportedProgram:
    if not isinstance(inputs, Mapping):
        inputs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    inputs = tree_map_only(Tensor, _batch_of_several, inputs)
    shapes = tree_map(lambda x: {0: torch.export.Dim.AUTO} if _batched(x) else None, inputs)
    arguments, keywords = ((), dict(inputs)) if isinstance(inputs, Mapping) else (inputs, None)
    return torch.export.export(model, arguments, keywords, dynamic_shapes=shapes)


def _batched(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _batch_of_several(example: Tensor) -> Tensor:
    """torch.export takes a size of one for a constant."""
    example = example.detach().cpu()
    return torch.cat([example, example]) if _batched(example) and len(example) == 1 else example
