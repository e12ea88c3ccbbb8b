"""What the user gave the runner, under names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

import fedahp_plugins as ahp


class Dataset(NamedTuple):
    """FedML's list of eight. The last three mappings go by client."""

    train_size: int
    test_size: int
    train: Any
    test: Any
    sizes: Any
    local_train: Any
    local_test: Any
    classes: int


@dataclass(frozen=True)
class Job:
    args: Any
    device: Any
    data: Dataset
    model: nn.Module
    config: ahp.Config
    #: A folder for the compact final model.
    export: str | None
    example_inputs: Any
    plugins: tuple[object, ...]
    #: By client in the simulator. Across silos, by rank, or one number for this process.
    max_parameters: Any = None

    @property
    def client_plugins(self) -> tuple[object, ...]:
        return (*self.config.plugins, *self.plugins)
