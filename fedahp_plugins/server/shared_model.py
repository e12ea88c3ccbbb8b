"""The global model: its current version, and the user's view of that."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fedahp_plugins.codec.layout import Layout, Tensors
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.packing import pack
from fedahp_plugins.codec.start import checksum
from fedahp_plugins.server.starting import first_model
from fedahp_plugins.server.versions import Version
from fedahp_plugins.server.views import View
from fedahp_plugins.structure.channels import Kept
from fedahp_plugins.values import Publication

if TYPE_CHECKING:
    from fedahp_plugins.config import Config


class SharedModel:
    def __init__(self, view: View, config: Config) -> None:
        self.view, self.whole, self.coded = view, view.whole, config.codec
        self._seed, state = config.seed, view.state()
        #: Tells these starting weights from those of another run.
        self.fingerprint = zlib.crc32(pack([checksum(name, state[name]) for name in self.whole]))
        first, pristine = first_model(view, config)
        #: The unpruned base of each tensor that the codec quantises from the first round on.
        self.start = {s.name: first.base[s.name] for s in self.whole.with_role("trained")}
        if not self.coded:
            self.start = {}
        self.adopt(Version.first(first, pristine))

    @property
    def layout(self) -> Layout:
        return self.version.layout

    def publish(self, weights: Tensors, publication: Publication, round_number: int) -> None:
        """Make new exact weights, in the current layout, the next version."""
        version = self.version.published(weights, publication, round_number, self.coded)
        reached = {*version.since, *version.quantised.walk}
        reached |= version.quantised.grid.keys() - self.view.tables
        pristine = {name: own for name, own in version.pristine.items() if name not in reached}
        self.adopt(replace(version, pristine=pristine))

    def reshape(self, kept: Kept) -> None:
        self.adopt(self.version.reshaped(kept, self.view.channels.layout(kept)))

    def regrow(self, old: Version, unheard: bool) -> None:
        version = self.version.reshaped(old.kept, old.layout, old, self._seed)
        if unheard:
            version = version.zeroed(self.view.channels.readers(old.kept, self.version.kept))
        self.adopt(version)

    def adopt(self, version: Version) -> None:
        """The user sees what clients get: they trained that, and it scores better.

        Only where training never reached, as in unused embedding rows, is the start not rounded.
        """
        self.version = version
        quantised, published = version.quantised, version.quantised.weights

        def shown(name: str) -> Tensor:
            if name not in version.pristine:
                return peek(published, name)
            own = self.whole[name].move(version.pristine[name], version.layout[name])
            if name not in quantised.grid:
                return own
            untouched = (peek(version.weights, name) == quantised.base[name]).all(1, keepdim=True)
            return torch.where(untouched, own, peek(published, name))

        self.view.show(version.layout, shown, version.kept)

    def dump(self, version: Version) -> dict[str, Any]:
        return version.dump(self.start)

    def parse(self, data: Mapping[str, Any]) -> Version:
        return Version.parse(data, self.whole, self.start)
