"""From a download and the model that a client holds, to the model that it holds next."""

from __future__ import annotations

from weakref import WeakValueDictionary

from torch import Tensor

from fedahp_plugins.codec.difference import read_model
from fedahp_plugins.codec.factors import moved, unpack_factors
from fedahp_plugins.codec.layout import Layout, Tensors
from fedahp_plugins.codec.model import QuantisedModel, same
from fedahp_plugins.codec.tensors import Quantised
from fedahp_plugins.protocol import layouts
from fedahp_plugins.protocol.frame import reading
from fedahp_plugins.protocol.messages import DownloadHeader, tensor_seed
from fedahp_plugins.protocol.moves import replay
from fedahp_plugins.protocol.updates import read_sets

#: The tensors that this process's clients decoded last. Nobody edits them, so all can share one.
_latest: WeakValueDictionary[tuple[bytes, str, str], Tensor] = WeakValueDictionary()


def read_download(
    header: DownloadHeader,
    body: memoryview,
    length: int,
    held: QuantisedModel | None,
    start: Tensors,
) -> QuantisedModel:
    with reading():
        if header.base is None or held is None:
            held = QuantisedModel(
                layouts.unpack_names(header.names or b"", length, entries_of(start))
            )
        layout = held.layout
        if header.selection is not None:
            layout = layouts.unpack_selection(header.selection, layout)
        model = read_model(body, layout, held, start)
        known = moved(held.factors, held.layout, layout)
        model.factors.update(unpack_factors(header.factors, layout, known))
        model.walk.update(replay(model.walk, header.moves, layout, header.seed))
    _share(header.run, model)
    return model


def read_plugin_tensors(header: DownloadHeader, layout: Layout) -> dict[str, Tensors]:
    seed = tensor_seed(header.seed, header.round, header.client_id)
    return read_sets(header.tensors, layout, seed)


def own_start(model: QuantisedModel) -> Tensors:
    """The bases that are the user's own starting weights, whole and in the user's type."""
    return {
        name: base
        for name, recipe in model.recipes.items()
        if isinstance(recipe, int)
        and (base := model.base[name]).dtype == model.layout[name].dtype
        and base.shape == model.layout[name].full_shape
    }


def entries_of(start: Tensors) -> int:
    return sum(max(tensor.numel(), 1) for tensor in start.values())


def _share(run: bytes, model: QuantisedModel) -> None:
    def shared(part: str, name: str, tensor: Tensor) -> Tensor:
        other = _latest.get((run, part, name))
        if other is None or not same(other, tensor):
            other = _latest[run, part, name] = tensor
        return other

    for name, base in model.base.items():
        model.base[name] = shared("base", name, base)
    for part, offsets in ("grid", model.grid), ("walk", model.walk):
        for name, offset in offsets.items():
            offsets[name] = Quantised(offset.step, shared(part, name, offset.integers))
