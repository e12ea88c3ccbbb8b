"""Match an app's initial arrays to its model: they say what is shared, and where it starts."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from flwr.app import ArrayRecord
from torch import nn

import fedahp_plugins as ahp
from fedahp_flower.arrays import Naming, is_positional


def naming_of(arrays: ArrayRecord, model: nn.Module, local_keys: Sequence[str]) -> Naming:
    state = model.state_dict()
    given = [array.numpy().shape for array in arrays.values()]
    if not is_positional(arrays):
        if unknown := [name for name in arrays if name not in state]:
            raise ahp.ModelError(
                f"The initial arrays have keys that the model lacks, such as {unknown[:3]}; its "
                f"own look like {list(state)[:3]}. Give FedAHPStrategy the model that they are "
                "from, without a prefix from torch.compile or DataParallel on one side only."
            )
        choices = [list(arrays)]
    else:
        parameters = dict(model.named_parameters())
        trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
        choices = [
            [name for name in names if not any(fnmatchcase(name, key) for key in local_keys)]
            for names in (state, parameters, trained)
        ]
    for names in choices:
        if names and given == [tuple(state[name].shape) for name in names]:
            return Naming(names, is_positional(arrays))
    raise ahp.ModelError(
        f"The {len(given)} initial arrays do not have the shapes of the model's tensors, so we "
        "cannot tell which is which. Give FedAHPStrategy the model that they are from. If they "
        "are a list that leaves tensors out, name just those in fedahp-local-keys."
    )


def loaded(model: nn.Module, arrays: ArrayRecord, naming: Naming) -> nn.Module:
    model = ahp.copy_model(model)
    model.load_state_dict(naming.state(arrays), strict=False)
    return model


def unshared(model: nn.Module, naming: Naming) -> list[str]:
    """The keys of the tensors that the app does not send under any name."""
    state = model.state_dict(keep_vars=True)
    shared = {id(state[name]) for name in naming.names}
    return [name for name, tensor in state.items() if id(tensor) not in shared]
