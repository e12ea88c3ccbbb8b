"""The server's side of the messages: send downloads, and check and keep what comes back."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fedahp_plugins.codec.lazy import Lazy, by_name, peek
from fedahp_plugins.errors import MessageError, PluginError
from fedahp_plugins.plugins import Plugins
from fedahp_plugins.protocol.frame import Kind, seal
from fedahp_plugins.protocol.messages import (
    LIFE_BYTES,
    ORIGINS_ONLY,
    DownloadHeader,
    Header,
    PreviewHeader,
    RevisionHeader,
    ScoreHeader,
    UploadHeader,
)
from fedahp_plugins.protocol.updates import read_update
from fedahp_plugins.server.downloads import Downloads, Holding
from fedahp_plugins.server.run import Run
from fedahp_plugins.server.shared_model import SharedModel
from fedahp_plugins.values import Broadcast, ClientId, Purpose, Receipt, Update


@dataclass(frozen=True)
class _Sent:
    """A download that awaits its answer."""

    plan: Broadcast
    target: Holding
    round: int
    length: int
    time: float


class Exchanges:
    """Clients go by the text of their ids, so 7 and "7" are one client on every host."""

    def __init__(self, run: Run, shared: SharedModel, plugins: Plugins, run_id: bytes) -> None:
        self._run, self._plugins = run, plugins
        self._run_id = run_id + os.urandom(LIFE_BYTES)
        self.downloads = Downloads(shared)
        self._float32_bytes = 4 * sum(slot.size for slot in shared.whole.values())
        self._awaited: dict[str, _Sent] = {}
        self._uploads: dict[str, tuple[Receipt, Holding, bytes]] = {}
        self.scores: dict[str, tuple[int, dict[str, float]]] = {}

    @property
    def receipts(self) -> list[Receipt]:
        return [self._uploads[key][0] for key in sorted(self._uploads)]

    def send(self, client_ids: Sequence[ClientId], purpose: Purpose) -> bytes:
        """One payload that serves all of these clients."""
        holdings = [self.downloads.holdings.get(str(client)) for client in client_ids]
        with self._run.undone_on_error(), self._run.timed():
            plans = [
                self._plan(c, purpose, held) for c, held in zip(client_ids, holdings, strict=True)
            ]
            targets = [self.downloads.target(plan.kept) for plan in plans]
            if len(plans) > 1 and all(_alike(plan, plans[0]) for plan in plans):
                payload = self._download(plans[0], _common(holdings), targets[0], None)
            else:
                parts = {
                    str(plan.client_id): self._download(plan, held, target, plan.client_id)
                    for plan, held, target in zip(plans, holdings, targets, strict=True)
                }
                payload = seal(Kind.BUNDLE, parts) if len(parts) > 1 else parts.popitem()[1]
        for plan, target in zip(plans, targets, strict=True):
            key = str(plan.client_id)
            self.downloads.holdings.pop(key, None)  # unknown until it answers
            lean = replace(plan, settings=dict.fromkeys(plan.settings))
            self._awaited[key] = _Sent(
                lean, target, self._run.round, len(payload), time.monotonic()
            )
            self._run.traffic.down += len(payload)
            self._run.traffic.float32 += self._float32_bytes
        return payload

    def accept_upload(self, client_id: ClientId, upload: bytes, seconds: float | None) -> None:
        arrival = time.monotonic()
        header, _ = UploadHeader.unseal(upload)
        sent = self._match(client_id, header, "train")
        if unknown := header.notes.keys() - sent.plan.settings.keys():
            raise MessageError(
                f"The upload has notes for {sorted(unknown)}, which its download did not ask "
                "for. A plugin must put its note under its own name."
            )
        with self._run.timed():
            update = self._open(upload, sent.target, client_id)
            for tensors in update.deltas, update.buffers:
                for name in tensors:
                    peek(tensors, name)  # raises now what aggregation would meet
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
        self._uploads[str(client_id)] = receipt, sent.target, bytes(upload)
        self._run.traffic.float32 += self._float32_bytes
        self._settle(client_id, header, len(upload))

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
        for key in sorted(self._uploads):
            receipt, target, upload = self._uploads[key]
            yield self._open(upload, target, receipt.client_id)

    def close_round(self) -> None:
        self._awaited, self._uploads, self.scores = {}, {}, {}

    def _plan(self, client_id: ClientId, purpose: Purpose, held: Holding | None) -> Broadcast:
        plan = Broadcast(client_id, purpose, held.version if held else None)
        self._plugins.call("on_broadcast", run=self._run, broadcast=plan)
        return plan

    def _download(
        self, plan: Broadcast, held: Holding | None, target: Holding, addressee: ClientId | None
    ) -> bytes:
        parcel = self.downloads.parcel(held, target, plan.send_weights)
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
        )
        try:
            return header.seal(parcel.body)
        except TypeError as error:
            raise PluginError(f"In the settings of {list(plan.settings)}, {error}.") from error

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
        self.downloads.confirm(key, self._awaited.pop(key).target, header.remembered)
        self._run.traffic.up += length

    def _open(self, upload: bytes, target: Holding, client_id: ClientId) -> Update:
        """The upload, with each tensor decoded when it is read."""
        header, body = UploadHeader.unseal(upload)
        held = self.downloads.edition(target)
        masks = self._plugins.masks(held.layout, held.weights, header.notes)
        decode = by_name(
            partial(read_update, body, held.layout, masks, held.weights, header.rotation_seed)
        )
        return Update(
            client_id=client_id,
            round=header.round,
            layout=held.layout,
            num_examples=header.num_examples,
            loss=header.loss,
            grad_norm=header.grad_norm,
            seconds=header.seconds,
            metrics=header.metrics,
            deltas=Lazy((s.name for s in held.layout.with_role("trained")), decode),
            buffers=Lazy((s.name for s in held.layout.with_role("buffer", "exact")), decode),
            notes=header.notes,
            masks=masks,
        )


def _alike(first: Broadcast, second: Broadcast) -> bool:
    def content(plan: Broadcast) -> Any:
        return seal(Kind.BUNDLE, [plan.settings, plan.kept, plan.send_weights])

    return bool(content(first) == content(second))


def _common(holdings: Sequence[Holding | None]) -> Holding | None:
    """The most that all of these clients are known to hold."""
    first = holdings[0]
    if first is None or any(not held or held.selection != first.selection for held in holdings):
        return None
    return first if len(set(holdings)) == 1 else Holding(ORIGINS_ONLY, first.selection)
