"""Save a model so that it can be used without this library."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn

from fedahp_plugins.codec.layout import is_dense
from fedahp_plugins.errors import FedAHPError, ModelError
from fedahp_plugins.files import PathLike, replacing
from fedahp_plugins.structure.inputs import brief
from fedahp_plugins.structure.program import trace_program
from fedahp_plugins.structure.untrained import untrained_keys

logger = logging.getLogger("fedahp")

Exportable = nn.Module | Mapping[str, Any] | Sequence[Any]


def export_model(model: Exportable, example_inputs: Any, directory: PathLike) -> None:
    """Write `model.safetensors` for `load_state_dict`, and `model.pt2` for `torch.export.load`.

    The program runs in eval mode on the CPU, and takes the sizes of input that the model does.
    There is none for arrays, or without example inputs. A list's arrays are named "0", "1"...
    """
    entries = _entries(model)
    if isinstance(model, nn.Module) and (local := untrained_keys(model)):
        shared = Path(directory, "shared.safetensors")
        _save_weights({key: entry for key, entry in entries.items() if key not in local}, shared)
        raise ModelError(
            f"This is the server's model, whose local layers ({', '.join(local[:3])}...) are "
            f"trained only at the sites, so its export would not work. The other weights are in "
            f"{shared}. Export Federation.site_model(client_id), or on another host the model "
            "that a site has trained."
        )
    _save_weights(entries, Path(directory, "model.safetensors"))
    program_path = Path(directory, "model.pt2")
    program_path.unlink(missing_ok=True)  # an older one would not match the new weights
    if not isinstance(model, nn.Module) or example_inputs is None:
        return
    try:
        program = trace_program(model, example_inputs)
        with replacing(program_path) as partial, partial.open("wb") as file:
            torch.export.save(program, file)
    except Exception as error:  # the user's forward can raise anything
        raise ModelError(
            f"The weights are saved in {directory}, but torch.export cannot save this model "
            f"({brief(error)}). Load them with fedahp_plugins.load_state_dict."
        ) from error


def export_or_warn(model: Exportable, example_inputs: Any, directory: PathLike) -> bool:
    """`export_model` for the end of a run, whose result no failure may cost. False if it failed."""
    try:
        export_model(model, example_inputs, directory)
    except Exception as error:
        reason = str(error) if isinstance(error, FedAHPError) else brief(error)
        logger.warning("the export to %s is incomplete: %s", directory, reason)
        return False
    return True


def _entries(model: Exportable) -> Mapping[str, Any]:
    if isinstance(model, nn.Module):
        return model.state_dict()
    return model if isinstance(model, Mapping) else {str(i): x for i, x in enumerate(model)}


def _save_weights(entries: Mapping[str, Any], path: Path) -> None:
    """What safetensors cannot hold, such as a layer's extra state, goes in its metadata as JSON."""
    tensors, metadata = {}, {"format": "pt"}
    for key, entry in entries.items():
        if hasattr(entry, "__array__") and not isinstance(entry, Tensor):
            entry = torch.from_numpy(np.array(entry))
        if isinstance(entry, Tensor) and entry.is_sparse:
            entry = entry.to_dense()
        if is_dense(entry):
            tensor = entry.detach().cpu().clone(memory_format=torch.contiguous_format)
            tensors[key] = torch.view_as_real(tensor) if tensor.dtype == torch.cdouble else tensor
        else:
            metadata[key] = json.dumps(entry, default=repr, skipkeys=True)
    with replacing(path) as partial:
        partial.write_bytes(save(tensors, metadata))
