"""The server's side of the messages: send downloads, and check and keep what comes back."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from torch import Tensor

from fedahp_plugins.codec.layout import Layout, Tensors
from fedahp_plugins.codec.lazy import Lazy, by_name
from fedahp_plugins.codec.model import QuantisedModel
from fedahp_plugins.codec.vector import SUMMED, Plan, VectorLayout
from fedahp_plugins.errors import MessageError, PluginError, UsageError
from fedahp_plugins.plugins import Plugins
from fedahp_plugins.protocol.frame import Kind, seal
from fedahp_plugins.protocol.layouts import pack_local
from fedahp_plugins.protocol.messages import (
    ANY_VERSION,
    LIFE_BYTES,
    DownloadHeader,
    Header,
    PreviewHeader,
    RevisionHeader,
    ScoreHeader,
    UploadHeader,
    tensor_seed,
)
from fedahp_plugins.protocol.updates import Projected, read_sets, read_update, write_sets
from fedahp_plugins.server.downloads import Downloads, Holding, Names
from fedahp_plugins.server.run import Run
from fedahp_plugins.server.shared_model import SharedModel
from fedahp_plugins.server.sums import Mean
from fedahp_plugins.values import Broadcast, ClientId, Purpose, Receipt, Update

#: Beyond this, a round's uploads are decoded again to be summed: memory must not follow the cohort.
_MAX_DECODED_BYTES = 1 << 26
_Entries = dict[str, Tensor | Projected]


@dataclass(frozen=True)
class _Sent:
    """A download that awaits its answer."""

    plan: Broadcast
    target: Holding
    start: Names
    round: int
    length: int
    time: float


@dataclass(frozen=True)
class _Upload:
    receipt: Receipt
    target: Holding
    data: bytes
    #: What checking it decoded, if there was room to keep that.
    decoded: _Entries | None


class Exchanges:
    """Clients go by the text of their ids, so 7 and "7" are one client on every host."""

    def __init__(self, run: Run, shared: SharedModel, plugins: Plugins, run_id: bytes) -> None:
        self._run, self._shared, self._plugins = run, shared, plugins
        self._run_id = run_id + os.urandom(LIFE_BYTES)
        self.downloads = Downloads(shared, run.config.start == "held")
        self._float32_bytes = 4 * sum(slot.size for slot in shared.whole.values())
        self._awaited: dict[str, _Sent] = {}
        self._uploads: dict[str, _Upload] = {}
        self._decoded_bytes = 0
        #: Under privacy: how this round's vectors are made, and their mean.
        self._vector_plan: Plan | None = None
        self._mean: Mean | None = None
        self.scores: dict[str, tuple[float, dict[str, float]]] = {}

    @property
    def receipts(self) -> list[Receipt]:
        if self._mean:
            return self._mean.receipts
        return [self._uploads[key].receipt for key in sorted(self._uploads)]

    def send(self, client_ids: Sequence[ClientId], purpose: Purpose) -> bytes:
        """One payload that serves all of these clients."""
        holdings = [self.downloads.holdings.get(str(client)) for client in client_ids]
        starts = [self.downloads.start_of(str(client)) for client in client_ids]
        with self._run.undone_on_error(), self._run.timed():
            plans = [
                self._plan(c, purpose, held) for c, held in zip(client_ids, holdings, strict=True)
            ]
            targets = [self.downloads.target(plan.kept) for plan in plans]
            if len(plans) > 1 and all(_alike(plan, plans[0]) for plan in plans):
                starts = [Names.intersection(*starts)] * len(plans)
                payload = self._download(plans[0], _common(holdings), targets[0], starts[0], None)
            else:
                parts = {
                    str(plan.client_id): self._download(plan, *rest, plan.client_id)
                    for plan, rest in zip(
                        plans, zip(holdings, targets, starts, strict=True), strict=True
                    )
                }
                payload = seal(Kind.BUNDLE, parts) if len(parts) > 1 else parts.popitem()[1]
        if SUMMED in plans[0].settings:
            self._vector_plan = Plan(*plans[0].settings[SUMMED])
        for plan, target, start in zip(plans, targets, starts, strict=True):
            key = str(plan.client_id)
            self.downloads.note_sent(key)
            lean = replace(plan, settings=dict.fromkeys(plan.settings), tensors={}, noise={})
            self._awaited[key] = _Sent(
                lean, target, start, self._run.round, len(payload), time.monotonic()
            )
            self._run.traffic.down += len(payload)
            self._run.traffic.float32 += self._float32_bytes
        return payload

    def accept_upload(self, client_id: ClientId, upload: bytes, seconds: float | None) -> None:
        if self._run.config.is_summed:
            raise UsageError("Under the option privacy, no upload comes alone. Call receive_mean.")
        arrival = time.monotonic()
        header, _ = UploadHeader.unseal(upload)
        sent = self._match(client_id, header, "train")
        if unknown := header.notes.keys() - sent.plan.settings.keys():
            raise MessageError(
                f"The upload has notes for {sorted(unknown)}, which its download did not ask "
                "for. A plugin must put its note under its own name."
            )
        with self._run.timed():
            decoded = self._check(upload, sent.target)
        receipt = Receipt(
            client_id=client_id,
            num_examples=header.num_examples,
            loss=header.loss,
            grad_norm=header.grad_norm,
            metrics=header.metrics,
            notes=header.notes,
            train_seconds=header.seconds,
            total_seconds=arrival - sent.time if seconds is None else seconds,
            bytes_down=sent.length,
            bytes_up=len(upload),
            kept=sent.plan.kept,
        )
        self._uploads[str(client_id)] = _Upload(receipt, sent.target, bytes(upload), decoded)
        self._run.traffic.float32 += self._float32_bytes
        self._settle(client_id, header, len(upload))

    def vector_layout(self) -> VectorLayout:
        if self._vector_plan is None:
            raise UsageError(
                "No download of this round asks for a vector. Set the option privacy, and send one."
            )
        run = self._run
        return VectorLayout(run.layout, self._vector_plan, run.config.seed, run.round)

    def accept_mean(
        self, client_ids: list[ClientId], vector: Any, noise: float, upload_bytes: int | None
    ) -> None:
        parts, keys = self.vector_layout(), sorted(map(str, client_ids))
        if self._mean or not self._awaited.keys() >= {*keys}:
            raise MessageError(
                "This round has its mean already, or a client in it got no download. It was "
                "dropped. Give one mean a round, and name the clients whose vectors it has."
            )
        self._mean = Mean(sorted(client_ids, key=str), parts, parts.checked(vector), noise)
        for key in keys:
            sent = self._awaited.pop(key)
            self.downloads.confirm(key, sent.target, True, sent.start)
        size = 4 * parts.length if upload_bytes is None else upload_bytes
        self._run.traffic.up += len(keys) * size
        self._run.traffic.float32 += len(keys) * self._float32_bytes

    def accept_score(self, client_id: ClientId, reply: bytes) -> None:
        header, _ = ScoreHeader.unseal(reply)
        self._match(client_id, header, "evaluate")
        self.scores[str(client_id)] = header.num_examples, header.metrics
        self._settle(client_id, header, len(reply))

    def accept_preview(self, client_id: ClientId, preview: bytes) -> None:
        header, _ = PreviewHeader.unseal(preview)
        self._match(client_id, header, "train")
        self._run.previews.append((header.loss, header.grad_norm))
        self._run.traffic.up += len(preview)

    def revision(self, client_id: ClientId) -> bytes:
        run, sent = self._run, self._awaited[str(client_id)]
        plan = self._plan(client_id, "train", sent.target)
        message = RevisionHeader(self._run_id, run.round, run.version, None, plan.settings).seal()
        run.traffic.down += len(message)
        return message

    def updates(self) -> Iterator[Update]:
        if self._mean:
            yield from self._mean.updates(self._run.quantised, self._run.round)
        for key in sorted(self._uploads):
            yield self._open(self._uploads[key])

    def close_round(self) -> None:
        self._awaited, self._uploads, self.scores = {}, {}, {}
        self._vector_plan = self._mean = None
        self._decoded_bytes = 0

    def _plan(self, client_id: ClientId, purpose: Purpose, held: Holding | None) -> Broadcast:
        plan = Broadcast(client_id, purpose, held.version if held else None)
        self._plugins.call("on_broadcast", run=self._run, broadcast=plan)
        return plan

    def _download(
        self,
        plan: Broadcast,
        held: Holding | None,
        target: Holding,
        start: Names,
        addressee: ClientId | None,
    ) -> bytes:
        parcel = self.downloads.parcel(held, target, plan.send_weights, start)
        header = DownloadHeader(
            run=self._run_id,
            round=self._run.round,
            version=target.version,
            client_id=addressee,
            evaluate=plan.purpose == "evaluate",
            seed=self._run.config.seed,
            base=parcel.base,
            names=parcel.names,
            selection=parcel.selection,
            settings=plan.settings,
            form=int(self._shared.view.form),
            coded=self._shared.coded,
            wants_grad_norm=plan.wants_grad_norm,
            moves=parcel.moves,
            tensors=self._coded_tensors(plan, target, addressee),
            local=None if parcel.selection is None else self._local_selection(plan),
            factors=parcel.factors,
            noised=self._run.config.privacy == "local",
        )
        try:
            return header.seal(parcel.body)
        except TypeError as error:
            raise PluginError(f"In the settings of {list(plan.settings)}, {error}.") from error

    def _local_selection(self, plan: Broadcast) -> bytes | None:
        channels = self._run.channels
        if not channels.follows_local:
            return None
        return pack_local(channels.local(self._shared.version.kept | plan.kept))

    def _coded_tensors(
        self, plan: Broadcast, target: Holding, addressee: ClientId | None
    ) -> dict[str, bytes]:
        if not plan.tensors:
            return {}
        run, layout = self._run, self.downloads.model_at(target).layout
        seed = tensor_seed(run.config.seed, run.round, addressee)
        sets = {name: run.layout.move(tensors, layout) for name, tensors in plan.tensors.items()}
        return write_sets(sets, layout, plan.noise, seed)

    def _match(self, client_id: ClientId, header: Header, purpose: Purpose) -> _Sent:
        """The download that this reply answers."""
        sent = self._awaited.get(str(client_id))
        if header.run != self._run_id:
            problem = "is from another run, or from before this server restarted"
        elif header.client_id is not None and str(header.client_id) != str(client_id):
            problem = f"was written by client {header.client_id!r}"
        elif header.round != (sent.round if sent else self._run.round):
            problem = f"is late: it is for round {header.round}, and this is {self._run.round}"
        elif purpose == "train" and str(client_id) in self._uploads:
            problem = "is a repeat: this round already has its upload"
        elif not sent or sent.plan.purpose != purpose or sent.target.version != header.version:
            problem = "is late or a repeat: it answers no open download"
        else:
            return sent
        raise MessageError(
            f"The reply from client {client_id!r} {problem}. It was dropped; the round can go on."
        )

    def _settle(self, client_id: ClientId, header: ScoreHeader, length: int) -> None:
        key = str(client_id)
        sent = self._awaited.pop(key)
        self.downloads.confirm(key, sent.target, header.remembered, sent.start)
        self._run.traffic.up += length

    def _check(self, upload: bytes, target: Holding) -> _Entries | None:
        """Raise now what aggregation would meet."""
        header, body = UploadHeader.unseal(upload)
        held, size = self.downloads.model_at(target), self._decoded_bytes
        masks = self._plugins.masks(held.layout, held.weights, header.notes)
        decoded: _Entries | None = {}
        for name, entry in self._read(header, body, held, masks)[1]:
            size += (entry.coordinates if isinstance(entry, Projected) else entry).nbytes
            decoded = None if size > _MAX_DECODED_BYTES else decoded
            if decoded is not None:
                decoded[name] = entry
        self._read_tensors(header, held.layout)
        if decoded is not None:
            self._decoded_bytes = size
        return decoded

    def _open(self, upload: _Upload) -> Update:
        """The upload, with each tensor made when it is read."""
        header, body = UploadHeader.unseal(upload.data)
        held = self.downloads.model_at(upload.target)
        layout = held.layout
        masks = self._plugins.masks(layout, held.weights, header.notes)
        names, _ = self._read(header, body, held, masks)
        entry = (
            lru_cache(1)(by_name(lambda: self._read(header, body, held, masks)[1]))
            if upload.decoded is None
            else upload.decoded.__getitem__
        )

        def tensor(name: str) -> Tensor:
            if isinstance(found := entry(name), Projected):
                return layout[name].from_real(found.subspace.spread(found.coordinates))
            return found

        return Update(
            client_id=upload.receipt.client_id,
            round=header.round,
            layout=layout,
            num_examples=header.num_examples,
            loss=header.loss,
            grad_norm=header.grad_norm,
            seconds=header.seconds,
            metrics=header.metrics,
            deltas=Lazy(names, tensor),
            buffers=Lazy((slot.name for slot in layout.with_role("buffer", "exact")), tensor),
            notes=header.notes,
            masks=masks,
            tensors=self._read_tensors(header, layout),
            projection=lambda name: found if isinstance(found := entry(name), Projected) else None,
        )

    def _read(
        self, header: UploadHeader, body: memoryview, held: QuantisedModel, masks: Tensors
    ) -> tuple[list[str], Iterator[tuple[str, Tensor | Projected]]]:
        seeds = header.rotation_seed, self._run.config.seed, header.round
        return read_update(body, held.layout, masks, held.weights, seeds)

    def _read_tensors(self, header: UploadHeader, layout: Layout) -> dict[str, Tensors]:
        return read_sets(header.tensors, layout, header.rotation_seed + 1)


def _alike(first: Broadcast, second: Broadcast) -> bool:
    def content(plan: Broadcast) -> Any:
        return seal(
            Kind.BUNDLE, [plan.settings, plan.kept, plan.send_weights, plan.wants_grad_norm]
        )

    return not (first.tensors or second.tensors) and bool(content(first) == content(second))


def _common(holdings: Sequence[Holding | None]) -> Holding | None:
    """The most that all of these clients are known to hold."""
    first = holdings[0]
    if first is None or any(not held or held.selection != first.selection for held in holdings):
        return None
    return first if len(set(holdings)) == 1 else Holding(ANY_VERSION, first.selection)
