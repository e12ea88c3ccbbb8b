"""The global model in its three forms: exact weights, the clients' edition, and a module."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fedahp_plugins.codec.editions import Edition
from fedahp_plugins.codec.grid import offset_on_grid, round_origins
from fedahp_plugins.codec.layout import Layout, Tensors
from fedahp_plugins.codec.lazy import Remade, peek
from fedahp_plugins.codec.tensors import Quantised, round_buffer
from fedahp_plugins.errors import ModelError
from fedahp_plugins.protocol.layouts import pack_selection, unpack_selection
from fedahp_plugins.structure.channels import Channels, Kept
from fedahp_plugins.structure.copies import copy_model
from fedahp_plugins.structure.flops import FlopCount, count_flops
from fedahp_plugins.structure.modules import layout_of
from fedahp_plugins.structure.resize import load_one_by_one

if TYPE_CHECKING:
    from fedahp_plugins.config import Config

_DEFAULT_GRID_STEP = 1 / 16


@dataclass(frozen=True, eq=False)
class Version:
    """The model at one moment. Nothing in it is ever edited, so keeping it is enough to undo."""

    number: int
    kept: Kept
    weights: Tensors
    edition: Edition
    grid_steps: dict[str, float] = field(default_factory=dict)
    #: Until something is learned, the module keeps the user's own, unrounded weights.
    pristine: Tensors | None = None


class SharedModel:
    def __init__(self, model: nn.Module, inputs: Any, config: Config, paddable: bool) -> None:
        if not isinstance(model, nn.Module):
            raise ModelError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
        self.whole = layout_of(model, config.local_keys)
        if not self.whole.with_role("trained"):
            raise ModelError(
                "The model has no shared weight that requires gradients, so there is nothing to "
                "learn. Unfreeze some, or name fewer in local_keys."
            )
        self.module, self.inputs = copy_model(model), inputs
        self.channels = Channels(self.module, inputs, self.whole, paddable, config.prune_frozen)
        self._codec = config.codec
        self._flops: tuple[Layout, FlopCount] | None = None
        weights = {n: w.cpu().clone() for n, w in self.whole.gather(model.state_dict()).items()}
        for slot in self.whole.with_role("trained"):
            if not weights[slot.name].isfinite().all():
                raise ModelError(f"'{slot.name}' starts with NaN or infinity. Initialise it.")
        self.origins = (
            round_origins(self.whole, weights, config.compression) if config.codec else {}
        )
        tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
        self.tables = {
            name: weights[name]
            for name, parameter in model.named_parameters()
            if id(parameter) in tables and name in self.origins
        }
        offsets = {
            name: Quantised(0.0, torch.zeros(origin.shape, dtype=torch.int8))
            for name, origin in self.origins.items()
        }
        values = {name: weight for name, weight in weights.items() if name not in offsets}
        edition = Edition(self.whole, self.origins, offsets, values)
        # The first exact weights are the origins, so `pristine` can have their room.
        exact = Remade(edition.weights, partial(peek, edition.weights))
        self.version = Version(0, {}, exact, edition, pristine=weights)

    @property
    def layout(self) -> Layout:
        return self.version.edition.layout

    @property
    def flops(self) -> FlopCount:
        if self._flops is None or self._flops[0] is not self.layout:
            self._flops = self.layout, count_flops(self.module, self.inputs)
        return self._flops[1]

    def copy(self) -> nn.Module:
        """For `evaluate`, which may do to it what it likes."""
        return copy_model(self.module).eval()

    def publish(
        self, weights: Tensors, grid_steps: Mapping[str, float], leads: Mapping[str, float]
    ) -> None:
        """Make new exact weights, in the current layout, the next version."""
        old = self.version

        def aim(name: str) -> Tensor:
            change = weights[name] - old.edition.origins[name]
            if lead := leads.get(name):
                change += (weights[name] - old.weights[name]).mul_(lead)
            return change

        offsets = {
            name: offset_on_grid(aim(name), offset, grid_steps.get(name, _DEFAULT_GRID_STEP))
            for name, offset in old.edition.offsets.items()
        }
        values = {name: weights[name] for name in old.edition.values}
        for slot in self.layout.with_role("buffer") if self._codec else ():
            unchanged = torch.equal(values[slot.name], old.weights[slot.name])
            values[slot.name] = (
                old.edition.values[slot.name] if unchanged else round_buffer(values[slot.name])
            )
        edition = Edition(self.layout, old.edition.origins, offsets, values)
        self.adopt(Version(old.number + 1, old.kept, weights, edition, dict(grid_steps)))

    def reshape(self, kept: Kept, fill: Version | None = None) -> None:
        """Make the next version one with the `kept` channels; any new ones come from `fill`."""
        old, layout = self.version, self.channels.layout(kept)
        edition = old.edition.moved_to(layout)
        weights = self.layout.move(old.weights, layout, fill.weights if fill else None)
        if fill is None:
            self.adopt(Version(old.number + 1, kept, weights, edition, old.grid_steps))
            return
        values = self.layout.move(old.edition.values, layout, fill.edition.values)
        edition = Edition(layout, fill.edition.origins, edition.offsets, values)
        self.version = replace(old, kept=kept, weights=weights, edition=edition)
        self.publish(weights, old.grid_steps, {})

    def adopt(self, version: Version) -> None:
        """The module gets the published weights: clients trained those, and they score better."""
        self.version = version
        published = version.pristine or version.edition.weights

        def shown(name: str) -> Tensor:
            if name not in self.tables:
                return peek(published, name)
            untouched = (peek(version.weights, name) == self.origins[name]).all(1, keepdim=True)
            return torch.where(untouched, self.tables[name], peek(published, name))

        load_one_by_one(self.module, self.layout, shown)

    def dump(self, version: Version) -> dict[str, Any]:
        """A version as plain data, which shares its tensors."""
        edition = version.edition
        return {
            "number": version.number,
            "kept": version.kept,
            "selection": pack_selection(edition.layout),
            "weights": version.weights,
            "offsets": {name: [q.step, q.integers] for name, q in edition.offsets.items()},
            "values": {n: v for n, v in edition.values.items() if v is not version.weights[n]},
            "grid_steps": version.grid_steps,
        }

    def parse(self, data: Mapping[str, Any]) -> Version:
        layout = unpack_selection(data["selection"], self.whole)
        offsets = {name: Quantised(*fields) for name, fields in data["offsets"].items()}
        weights: dict[str, Tensor] = layout.gather(data["weights"])
        values = {n: w for n, w in weights.items() if n not in offsets} | data["values"]
        edition = Edition(layout, self.whole.move(self.origins, layout), offsets, values)
        return Version(data["number"], data["kept"], weights, edition, data["grid_steps"])
