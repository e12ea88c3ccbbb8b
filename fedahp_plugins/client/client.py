"""The client: a download becomes a state dict, and a trained state dict becomes an upload."""

from __future__ import annotations

import time
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import Tensor

from fedahp_plugins.client.budget import Budget, Budgeted
from fedahp_plugins.client.changes import changes, norm_of
from fedahp_plugins.client.holding import entries_of, own_start, read_download, read_plugin_tensors
from fedahp_plugins.client.vectors import vector_of
from fedahp_plugins.codec import heap
from fedahp_plugins.codec.arrays import Arrays, Form, as_tensors
from fedahp_plugins.codec.difference import Known, LacksStart, read_model, write_model
from fedahp_plugins.codec.factors import Factors
from fedahp_plugins.codec.layout import Layout, Tensors, require_keys
from fedahp_plugins.codec.lazy import made, peek
from fedahp_plugins.codec.model import QuantisedModel
from fedahp_plugins.codec.packing import to_bits
from fedahp_plugins.codec.start import checksum
from fedahp_plugins.codec.vector import SUMMED, Plan, Vector, VectorLayout, clipped
from fedahp_plugins.errors import MessageError, PluginError, UsageError
from fedahp_plugins.plugins import Plugins, copy_containers
from fedahp_plugins.protocol import layouts
from fedahp_plugins.protocol.frame import Kind, reading, seal, unseal
from fedahp_plugins.protocol.greeting import Greeting, as_limit
from fedahp_plugins.protocol.messages import (
    ANY_VERSION,
    RUN_BYTES,
    DownloadHeader,
    PreviewHeader,
    RevisionHeader,
    ScoreHeader,
    UploadHeader,
)
from fedahp_plugins.protocol.migration import old_model
from fedahp_plugins.protocol.updates import read_sets, write_sets, write_update
from fedahp_plugins.scoring import as_metrics
from fedahp_plugins.structure.local import Received
from fedahp_plugins.values import ClientId, Download, Purpose, Update

_MAX_LOCAL_CUTS = 16
_T = TypeVar("_T")


@dataclass(frozen=True)
class _Held:
    """The last download. `arrival` is None once it has been answered."""

    header: DownloadHeader
    model: QuantisedModel
    arrival: float | None
    remembered: bool
    budget: Budget


class Client:
    """One participant. It takes its options from the downloads.

    `plugins` are the objects or installed names of any plugins that are not built in. `start` is
    this client's own copy of the starting weights, which then need not travel. A client that
    can hold only `max_parameters` says so in its `greeting`, and gets a sub-model that fits.
    """

    def __init__(
        self,
        client_id: ClientId | None = None,
        plugins: Iterable[object] = (),
        start: Arrays | None = None,
        max_parameters: int | None = None,
    ) -> None:
        self.max_parameters = as_limit(max_parameters)
        self.client_id = int(client_id) if isinstance(client_id, Integral) else client_id
        self._plugins = Plugins(plugins)
        self._start = {} if start is None else as_tensors(_weights_of(start))
        self._companions: dict[str, Tensors] = {}
        #: How local layers have been cut, the latest first.
        self._local_cuts: list[bytes] = []
        self._held: _Held | None = None

    @property
    def layout(self) -> Layout:
        """The shapes of the last download. `layout.select({})` is the unpruned model's."""
        if self._held is None:
            raise UsageError("This client has no model yet. Call receive first.")
        return self._held.model.layout

    @property
    def has_state(self) -> bool:
        """Whether a plugin keeps something here, which no download could bring back."""
        return any(self._plugins.states.values()) or bool(self._companions)

    @property
    def wants_grad_norm(self) -> bool:
        """Whether the method needs a gradient norm for the last download. If not, none is sent."""
        return bool(self._held and self._held.header.wants_grad_norm)

    @property
    def wants_vector(self) -> bool:
        """Whether the last download is to be answered by `send_vector`."""
        return bool(self._held and SUMMED in self._held.header.settings)

    def greeting(self) -> bytes:
        """For `Server.greet`: a checksum of each of the starting weights, and `max_parameters`."""
        checksums = [checksum(name, tensor) for name, tensor in self._start.items()]
        return Greeting(checksums, self.max_parameters).seal()

    @property
    def budget(self) -> Budget | None:
        """For a host: that of the download that is being trained on, if there is one."""
        held = self._held
        is_open = held and held.arrival is not None and not held.header.evaluate
        return held.budget if held and is_open else None

    def budgeted(self, batches: Iterable[_T]) -> Budgeted[_T]:
        """The share of a pass over `batches` that the server allows this client this round.

        It is all of it unless `stragglers` is on. Go on reporting the full number of examples.
        """
        return Budgeted(batches, lambda: self.budget)

    def receive(self, download: bytes) -> Any:
        """The state dict to load with `fedahp_plugins.load_state_dict`; or the server's arrays."""
        header, body = DownloadHeader.unseal(self._own_part(download))
        self._check_fit(header)
        self._plugins.require(header.settings)
        cuts = self._local_cuts if header.local is None else [header.local, *self._local_cuts]
        cuts = list(dict.fromkeys(cuts))[:_MAX_LOCAL_CUTS]
        with reading():
            local = [layouts.unpack_local(cut) for cut in cuts]
        held = self._held
        if held and held.header.coded and self._is_repeat(header):
            model = held.model
        else:
            model = read_download(
                header, body, len(download), held.model if held else None, self._start
            )
        layout = model.layout
        if self.max_parameters and layout.parameters > self.max_parameters:
            raise UsageError(
                f"The download has {layout.parameters:,} parameters, and this client can hold "
                f"{self.max_parameters:,}. Give its greeting() to Server.greet before the round."
            )
        purpose: Purpose = "evaluate" if header.evaluate else "train"
        tensors = read_plugin_tensors(header, layout)
        arrived = Download(header.round, purpose, layout, model.weights, tensors=tensors)
        with self._plugins.undone_on_error():
            companions = {}
            if held and held.header.run[:RUN_BYTES] != header.run[:RUN_BYTES]:
                self._plugins.states = {}
            elif held:
                companions = {n: self.layout.move(t, layout) for n, t in self._companions.items()}
            self._plugins.call_named(
                "on_client_receive", header.settings, download=arrived, companions=companions
            )
            supplied = {n: arrived.weights[n] for n in arrived.weights.keys() - model.base.keys()}
            layout.check_shapes(supplied | arrived.train_from)
            require_keys(layout, dict.fromkeys([*arrived.weights, *arrived.train_from]))
            given = made(arrived.weights) | arrived.train_from
        model = replace(model, base=model.base | supplied)
        self._held = _Held(_bare(header), model, time.time(), held is not None, Budget())
        self._held.budget.share, self._held.budget.seed = arrived.steps, self._seed(self._held, {})
        self._companions, self._local_cuts = companions, cuts
        # The user may train the tensors that they gave as the start, and ours stay as they are.
        self._start |= own_start(model)
        del held
        heap.trim(layout)  # the old model is free by now
        # All are allocated before any is computed, so that no gaps form between them.
        state = {slot.name: torch.empty(slot.shape, dtype=slot.dtype) for slot in layout.values()}
        for name, tensor in state.items():
            tensor.copy_(given[name].detach() if name in given else model.weight(name, tensor))
        state = layout.with_aliases(state)
        return Form(header.form).dress(Received(state, local[0], local[1:]) if local else state)

    def send(
        self,
        state_dict: Arrays,
        *,
        num_examples: float,
        loss: float | None = None,
        grad_norm: float | None = None,
        seconds: float | None = None,
        metrics: Mapping[str, Any] | None = None,
        partial: bool = False,
    ) -> bytes:
        """The upload for the trained weights. If `partial`, those that it lacks are unchanged."""
        held, arrival = self._open("train")
        if seconds is None:
            seconds = max(time.time() - arrival, 0.0)
        if held.header.noised:
            loss = grad_norm = metrics = None
        received, settings = held.model.weights, held.header.settings
        deltas, buffers = changes(self.layout, _weights_of(state_dict), received, partial)
        header = UploadHeader(
            *self._address(held),
            remembered=held.remembered,
            num_examples=_count(num_examples),
            metrics=as_metrics(metrics),
            loss=_number(loss),
            grad_norm=self._grad_norm(grad_norm, deltas),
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
            steps=held.budget.used,
            least_steps=held.budget.least,
        )
        with self._plugins.undone_on_error():
            companions = copy_containers(self._companions)
            self._plugins.call_named(
                "on_client_update",
                settings,
                update=update,
                received=received,
                companions=companions,
            )
            # Deltas that a plugin kept unread must be made before the caller's weights change.
            self._plugins.states, companions = copy_containers([self._plugins.states, companions])
            try:
                # The server sees the notes as they travel, in single precision: so must we.
                header = UploadHeader.unseal(replace(header, notes=update.notes).seal())[0]
            except TypeError as error:
                raise PluginError(f"In the notes of {list(update.notes)}, {error}.") from error
            update.masks = self._plugins.masks(self.layout, received, header.notes)
            tensors = write_sets(update.tensors, self.layout, update.noise, update.seed + 1)
            if self._plugins.having("on_client_sent"):
                sent = read_sets(tensors, self.layout, update.seed + 1)
                self._plugins.call_named(
                    "on_client_sent", settings, tensors=sent, companions=companions
                )
            body = write_update(update, received, held.header.seed)
            upload = replace(header, tensors=tensors).seal(body)
        self._companions = companions
        self._close(held)
        return upload

    def send_vector(
        self, state_dict: Arrays, *, clipping_norm: float | None = None, partial: bool = False
    ) -> Vector:
        """Under the option `privacy`, in place of `send`: the update as one array of floats.

        It is as long on every client, and the server needs only the cohort's weighted mean. Its
        norm is at most `clipping_norm`. If training diverged, it is zero.
        """
        held, _ = self._open("train", vector=True)
        if clipping_norm is not None and not clipping_norm > 0:
            raise UsageError(f"clipping_norm is {clipping_norm}. Give a number above 0, or None.")
        header, trained = held.header, _weights_of(state_dict)
        with reading():
            plan = Plan(*header.settings[SUMMED])
            parts = VectorLayout(self.layout, plan, header.seed, header.round)
        if plan.noised and clipping_norm is None:
            raise UsageError(
                "Under central privacy the bound must be put on the vector, which can be longer "
                "than the update. Give clipping_norm; math.inf if the server clips the vectors."
            )
        vector = vector_of(self.layout, parts, trained, held.model.weights, partial)
        self._close(held)
        return clipped(vector, clipping_norm)

    def send_score(self, metrics: Any, *, num_examples: float) -> bytes:
        """The answer to an evaluation download: an accuracy, or a mapping of metrics."""
        held, _ = self._open("evaluate")
        header = ScoreHeader(
            *self._address(held), held.remembered, _count(num_examples), as_metrics(metrics)
        )
        header.check()
        self._close(held)
        return header.seal()

    def preview(
        self, state_dict: Arrays, loss: float | None, grad_norm: float | None = None
    ) -> bytes:
        """Before `send`, for `Server.revise`: the statistics that the upload will have."""
        held, _ = self._open("train")
        if held.header.noised:
            loss = grad_norm = None
        deltas, _ = changes(self.layout, _weights_of(state_dict), held.model.weights, partial=False)
        header = PreviewHeader(
            *self._address(held), _number(loss), self._grad_norm(grad_norm, deltas)
        )
        header.check()
        return header.seal()

    def revise(self, revision: bytes) -> None:
        """Take this client's part of what `Server.revise` gave, before `send`."""
        held, _ = self._open("train")
        header, _ = RevisionHeader.unseal(revision)
        if (header.run, header.round) != (held.header.run, held.header.round):
            raise MessageError("This revision is for another round or run. Drop it.")
        self._plugins.require(header.settings)
        self._held = replace(held, header=replace(held.header, settings=header.settings))

    def to_bytes(self) -> bytes:
        """The client's whole state, compressed: the model that it holds, and its plugins'."""
        state: dict[str, Any] = {"id": self.client_id, "plugins": self._plugins.dump()}
        if self._local_cuts:
            state["local"] = self._local_cuts
        if self.max_parameters:
            state["max_parameters"] = self.max_parameters
        if self._held is None:
            return seal(Kind.CLIENT_STATE, state)
        held = self._held
        if self.budget:
            state["budget"] = astuple(self.budget)
        state["header"], state["arrival"] = held.header.seal(), held.arrival
        state["remembered"], state["companions"] = held.remembered, self._companions
        state["names"] = layouts.pack_names(self.layout)
        state["selection"] = layouts.pack_selection(self.layout)
        if held.model.factors:
            state["factors"] = {name: own.dump() for name, own in held.model.factors.items()}
        own = self._start.keys() & own_start(held.model)
        body = write_model(held.model, Known(start=own), held.header.coded, hurry=True)
        return seal(Kind.CLIENT_STATE, state, layouts.padded(body, self.layout, own))

    @classmethod
    def from_bytes(
        cls, data: bytes, plugins: Iterable[object] = (), start: Arrays | None = None
    ) -> Client:
        """The state leaves out what `start` had. Without that, the client holds no model."""
        _, state, body = unseal(data, Kind.CLIENT_STATE, stored=True)
        with reading(), suppress(LacksStart):
            client = cls(state["id"], plugins, start, state.get("max_parameters"))
            client._plugins.states = dict(state["plugins"])
            client._local_cuts = list(state.get("local", ()))
            if "header" in state:
                header, _ = DownloadHeader.unseal(state["header"], stored=True)
                whole = layouts.unpack_names(state["names"], len(data), entries_of(client._start))
                layout = layouts.unpack_selection(state["selection"], whole)
                client._plugins.require(header.settings)
                if data[2] < 3:
                    model = QuantisedModel(layout, old_model(body, layout))
                else:
                    model = read_model(body, layout, QuantisedModel(layout), client._start)
                model.factors.update({n: Factors(*f) for n, f in state.get("factors", {}).items()})
                remembered, budget = bool(state["remembered"]), Budget(*state.get("budget", ()))
                client._held = _Held(header, model, state["arrival"], remembered, budget)
                client._companions = dict(state.get("companions", {}))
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
            held and (header.base in (held.version, ANY_VERSION) or self._is_repeat(header))
        ):
            problem = "builds on a version of the model that this client does not hold"
        else:
            return
        raise MessageError(
            f"The download {problem}. Skip this round: a client that does not answer gets the "
            "whole model next time."
        )

    def _is_repeat(self, header: DownloadHeader) -> bool:
        return bool(self._held and _bare(header).seal() == self._held.header.seal())

    def _open(self, purpose: Purpose, vector: bool = False) -> tuple[_Held, float]:
        held = self._held
        if held is None or held.arrival is None:
            raise UsageError("There is no download to answer. Call receive first, once a round.")
        if held.header.evaluate != (purpose == "evaluate") or vector != self.wants_vector:
            right = "send_vector" if self.wants_vector else "send"
            right = "send_score" if held.header.evaluate else right
            raise UsageError(f"The last download asks for another kind of answer. Call {right}.")
        return held, held.arrival

    def _close(self, held: _Held) -> None:
        """Keep only what the next download can build on."""
        lean = held.model if held.header.coded else held.model.without_trained()
        self._held = replace(held, model=lean, arrival=None)

    def _address(self, held: _Held) -> tuple[bytes, int, int, ClientId | None]:
        header = held.header
        own_id = header.client_id if self.client_id is None else self.client_id
        return header.run, header.round, header.version, own_id

    def _grad_norm(self, measured: float | None, deltas: Tensors) -> float | None:
        if not self.wants_grad_norm:
            return None
        return norm_of(deltas) if measured is None else float(measured)

    def _seed(self, held: _Held, deltas: Tensors) -> int:
        """Clients must round independently, even nameless ones that share a download."""
        own_id = self._address(held)[3]
        seed = zlib.crc32(f"{held.header.seed}/{held.header.round}/{own_id}".encode())
        for name in deltas if own_id is None else ():
            seed = zlib.crc32(to_bits(peek(deltas, name)).data, seed)
        return seed


def _bare(header: DownloadHeader) -> DownloadHeader:
    return replace(
        header, names=None, selection=None, moves=[], tensors={}, local=None, factors=None
    )


def _weights_of(weights: Any) -> Any:
    return weights.state_dict() if isinstance(weights, torch.nn.Module) else weights


def _count(value: Any) -> Any:
    """numpy's and torch's numbers as Python's, and a whole one as an int, which travels exactly."""
    value = value.item() if hasattr(value, "item") else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _number(value: Any) -> float | None:
    return None if value is None else float(value.detach() if isinstance(value, Tensor) else value)
