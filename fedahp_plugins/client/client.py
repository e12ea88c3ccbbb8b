"""The client: a download becomes a state dict, and a trained state dict becomes an upload."""

from __future__ import annotations

import math
import time
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from fedahp_plugins.codec import heap
from fedahp_plugins.codec.editions import Edition, read_edition, write_edition
from fedahp_plugins.codec.layout import Layout, Tensors, require_keys
from fedahp_plugins.codec.lazy import Lazy, peek, view
from fedahp_plugins.codec.packing import to_bits
from fedahp_plugins.errors import MessageError, PluginError, UsageError
from fedahp_plugins.plugins import Plugins, copy_containers
from fedahp_plugins.protocol import layouts
from fedahp_plugins.protocol.frame import Kind, reading, seal, unseal
from fedahp_plugins.protocol.messages import (
    ORIGINS_ONLY,
    RUN_BYTES,
    DownloadHeader,
    PreviewHeader,
    RevisionHeader,
    ScoreHeader,
    UploadHeader,
)
from fedahp_plugins.protocol.migration import old_model
from fedahp_plugins.protocol.updates import write_update
from fedahp_plugins.scoring import as_metrics
from fedahp_plugins.values import ClientId, Download, Purpose, Update

_TRIMS_PER_PASS = 6


@dataclass(frozen=True)
class _Held:
    """The last download. `arrival` is None once it has been answered."""

    header: DownloadHeader
    edition: Edition
    arrival: float | None
    remembered: bool


class Client:
    """One participant. It takes its options from the downloads.

    `plugins` are the objects or installed names of any plugins that are not built in.
    """

    def __init__(self, client_id: ClientId | None = None, plugins: Iterable[object] = ()) -> None:
        self.client_id = int(client_id) if isinstance(client_id, Integral) else client_id
        self._plugins = Plugins(plugins)
        self._held: _Held | None = None

    @property
    def layout(self) -> Layout:
        """The shapes of the last download. `layout.select({})` is the unpruned model's."""
        if self._held is None:
            raise UsageError("This client has no model yet. Call receive first.")
        return self._held.edition.layout

    @property
    def has_state(self) -> bool:
        """Whether a plugin keeps something here, which no download could bring back."""
        return any(self._plugins.states.values())

    def receive(self, download: bytes) -> Tensors:
        """The state dict to load, with `fedahp_plugins.load_state_dict`."""
        header, body = DownloadHeader.unseal(self._own_part(download))
        self._check_fit(header)
        self._plugins.require(header.settings)
        with reading():
            edition = self._decode(header, body, len(download))
        purpose: Purpose = "evaluate" if header.evaluate else "train"
        arrived = Download(header.round, purpose, edition.layout, edition.weights)
        with self._plugins.undone_on_error():
            if self._held and self._held.header.run[:RUN_BYTES] != header.run[:RUN_BYTES]:
                self._plugins.states = {}
            self._plugins.call_named("on_client_receive", header.settings, download=arrived)
            supplied = {n: arrived.weights[n] for n in arrived.weights.keys() - edition.weights}
            edition.layout.check_shapes(supplied | arrived.train_from)
            start = view(arrived.weights)
            start.update(arrived.train_from)
            require_keys(edition.layout, start)
        edition = replace(edition, values=edition.values | supplied)
        header = replace(header, names=None, selection=None)
        self._held = _Held(header, edition, time.time(), remembered=self._held is not None)
        heap.trim(self.layout)  # the old edition is free by now
        # All are allocated before any is computed, so that no gaps form between them.
        state = {s.name: torch.empty(s.shape, dtype=s.dtype) for s in self.layout.values()}
        for name, tensor in state.items():
            tensor.copy_(peek(start, name).detach())
        return self.layout.with_aliases(state)

    def send(
        self,
        state_dict: Mapping[str, Tensor],
        *,
        num_examples: int,
        loss: float | None = None,
        grad_norm: float | None = None,
        seconds: float | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> bytes:
        """The upload for the trained `state_dict`."""
        held, arrival = self._open("train")
        if seconds is None:
            seconds = max(time.time() - arrival, 0.0)
        received, settings = held.edition.weights, held.header.settings
        deltas, buffers, norm = self._changes(state_dict, received)
        header = UploadHeader(
            *self._address(held),
            remembered=held.remembered,
            num_examples=_count(num_examples),
            metrics=as_metrics(metrics),
            loss=_number(loss),
            grad_norm=norm if grad_norm is None else float(grad_norm),
            seconds=float(seconds),
            rotation_seed=self._seed(held, deltas),
            notes={},
        )
        header.check()
        update = Update(
            header.client_id,
            header.round,
            self.layout,
            header.num_examples,
            header.loss,
            header.grad_norm,
            header.seconds,
            header.metrics,
            deltas,
            buffers,
            seed=header.rotation_seed,
        )
        with self._plugins.undone_on_error():
            self._plugins.call_named("on_client_update", settings, update=update, received=received)
            # Deltas that a plugin kept unread must be made before the caller's weights change.
            self._plugins.states = copy_containers(self._plugins.states)
            try:
                # The server sees the notes as they travel, in single precision: so must we.
                header = UploadHeader.unseal(replace(header, notes=update.notes).seal())[0]
            except TypeError as error:
                raise PluginError(f"In the notes of {list(update.notes)}, {error}.") from error
            update.masks = self._plugins.masks(self.layout, received, header.notes)
            upload = header.seal(write_update(update, received, header.rotation_seed))
        self._close(held)
        return upload

    def send_score(self, metrics: Any, *, num_examples: int) -> bytes:
        """The answer to an evaluation download: an accuracy, or a mapping of metrics."""
        held, _ = self._open("evaluate")
        header = ScoreHeader(
            *self._address(held), held.remembered, _count(num_examples), as_metrics(metrics)
        )
        header.check()
        self._close(held)
        return header.seal()

    def preview(
        self, state_dict: Mapping[str, Tensor], loss: float | None, grad_norm: float | None = None
    ) -> bytes:
        """Before `send`, for `Server.revise`: the statistics that the upload will have."""
        held, _ = self._open("train")
        if grad_norm is None:
            grad_norm = self._changes(state_dict, held.edition.weights)[2]
        header = PreviewHeader(*self._address(held), _number(loss), float(grad_norm))
        header.check()
        return header.seal()

    def revise(self, revision: bytes) -> None:
        held, _ = self._open("train")
        header, _ = RevisionHeader.unseal(revision)
        if (header.run, header.round) != (held.header.run, held.header.round):
            raise MessageError("This revision is for another round or run. Drop it.")
        self._plugins.require(header.settings)
        self._held = replace(held, header=replace(held.header, settings=header.settings))

    def to_bytes(self) -> bytes:
        """The client's whole state, compressed: the model that it holds, and its plugins'."""
        state: dict[str, Any] = {"id": self.client_id, "plugins": self._plugins.dump()}
        if self._held is None:
            return seal(Kind.CLIENT_STATE, state)
        state["header"], state["arrival"] = self._held.header.seal(), self._held.arrival
        state["remembered"] = self._held.remembered
        state["names"] = layouts.pack_names(self.layout)
        state["selection"] = layouts.pack_selection(self.layout)
        body = write_edition(self._held.edition, None, hurry=True)
        return seal(Kind.CLIENT_STATE, state, layouts.padded(body, self.layout))

    @classmethod
    def from_bytes(cls, data: bytes, plugins: Iterable[object] = ()) -> Client:
        _, state, body = unseal(data, Kind.CLIENT_STATE, stored=True)
        with reading():
            client = cls(state["id"], plugins)
            client._plugins.states = dict(state["plugins"])
            if "header" in state:
                header, _ = DownloadHeader.unseal(state["header"], stored=True)
                whole = layouts.unpack_names(state["names"], len(data))
                layout = layouts.unpack_selection(state["selection"], whole)
                client._plugins.require(header.settings)
                if data[2] < 3:
                    edition = Edition(layout, values=old_model(body, layout))
                else:
                    edition = read_edition(body, layout, None)
                client._held = _Held(header, edition, state["arrival"], bool(state["remembered"]))
        return client

    def _own_part(self, download: bytes) -> bytes:
        kind, parts, _ = unseal(download, Kind.DOWNLOAD, Kind.BUNDLE)
        if kind == Kind.DOWNLOAD:
            return download
        if not isinstance(parts, dict) or str(self.client_id) not in parts:
            raise MessageError(
                f"This download has a part for each client, but none for {self.client_id!r}. "
                "Make the Client with the id that the server knows it by."
            )
        part: bytes = parts[str(self.client_id)]
        return part

    def _check_fit(self, header: DownloadHeader) -> None:
        held = self._held.header if self._held and self._held.header.run == header.run else None
        ids = (self.client_id, header.client_id)
        if None not in ids and str(ids[0]) != str(ids[1]):
            problem = f"is for client {ids[1]!r}, and this is {ids[0]!r}"
        elif held and (header.round, header.version) < (held.round, held.version):
            problem = f"is late: it is for round {header.round}, and round {held.round} has come"
        elif header.base is not None and not (
            held and (header.base in (held.version, ORIGINS_ONLY) or self._is_repeat(header))
        ):
            problem = "builds on a version of the model that this client does not hold"
        else:
            return
        raise MessageError(
            f"The download {problem}. Skip this round: a client that does not answer gets the "
            "whole model next time."
        )

    def _is_repeat(self, header: DownloadHeader) -> bool:
        bare = replace(header, names=None, selection=None)
        return bool(self._held and bare.seal() == self._held.header.seal())

    def _decode(self, header: DownloadHeader, body: memoryview, length: int) -> Edition:
        if header.base is None or self._held is None:
            held, layout = None, layouts.unpack_names(header.names or b"", length)
        else:
            held, layout = self._held.edition, self.layout
            if held.offsets and self._is_repeat(header):
                return held
        if header.selection is not None:
            layout = layouts.unpack_selection(header.selection, layout)
        return read_edition(body, layout, held)

    def _open(self, purpose: Purpose) -> tuple[_Held, float]:
        held = self._held
        if held is None or held.arrival is None:
            raise UsageError("There is no download to answer. Call receive first, once a round.")
        if held.header.evaluate != (purpose == "evaluate"):
            right = "send_score" if held.header.evaluate else "send"
            raise UsageError(f"The last download asks for another kind of answer. Call {right}.")
        return held, held.arrival

    def _close(self, held: _Held) -> None:
        """Keep only what the next download can build on."""
        lean = held.edition if held.edition.offsets else held.edition.without_trained()
        self._held = replace(held, edition=lean, arrival=None)

    def _address(self, held: _Held) -> tuple[bytes, int, int, ClientId | None]:
        header = held.header
        own_id = header.client_id if self.client_id is None else self.client_id
        return header.run, header.round, header.version, own_id

    def _changes(
        self, state_dict: Mapping[str, Tensor], received: Tensors
    ) -> tuple[Tensors, Tensors, float]:
        """The deltas, the buffers, and the deltas' norm."""
        layout = self.layout
        trained = layout.gather(state_dict)

        names = [slot.name for slot in layout.with_role("trained")]
        trim_at = set(names[:: len(names) // _TRIMS_PER_PASS + 1])

        def delta(name: str) -> Tensor:
            if name in trim_at:  # a pass that keeps a little of each delta leaves gaps
                heap.trim(layout)
            # A half-precision model started from rounded weights, and that rounding is no update.
            start = peek(received, name).to(layout[name].dtype).to(trained[name].device)
            return (trained[name] - start).contiguous()

        # A large model's are made again at each read, which trades time for memory.
        deltas = Lazy(names, delta) if heap.is_large(layout) else {n: delta(n) for n in names}
        buffers = {slot.name: trained[slot.name] for slot in layout.with_role("buffer", "exact")}
        norm = math.hypot(*(float(torch.linalg.vector_norm(peek(deltas, n))) for n in names))
        if not math.isfinite(norm):
            raise MessageError(
                "The trained weights hold NaN or infinity, so training diverged, and nothing was "
                "sent. Lower the learning rate, or check this client's data."
            )
        return deltas, buffers, norm

    def _seed(self, held: _Held, deltas: Tensors) -> int:
        """Clients must round independently, even nameless ones that share a download."""
        own_id = self._address(held)[3]
        seed = zlib.crc32(f"{held.header.seed}/{held.header.round}/{own_id}".encode())
        for name in deltas if own_id is None else ():
            seed = zlib.crc32(to_bits(peek(deltas, name)).data, seed)
        return seed


def _count(value: Any) -> Any:
    """numpy's and torch's integers, and a whole float, as an int. The header refuses the rest."""
    value = value.item() if hasattr(value, "item") else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _number(value: Any) -> float | None:
    return None if value is None else float(value.detach() if isinstance(value, Tensor) else value)
