"""A run under secure aggregation or central privacy: each node replies with one vector.

Flower masks, clips and noises those as it would a model. Our server gets only what comes out.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from logging import INFO
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message
from flwr.common import log

import fedahp_plugins as ahp
from fedahp_flower import envelope
from fedahp_flower.arrays import fitted
from fedahp_flower.exchange import as_error, node_of, upload_of, with_arrays
from fedahp_flower.rule import shadowed
from fedahp_flower.session import Aggregate, Outcome, Session
from fedahp_plugins.codec.vector import Vector, clipped, read_vector
from fedahp_plugins.hosting.vectors import model_after, vector_to

#: SecAgg+ sends each entry as a 64-bit integer.
_MASKED_BYTES = 8
#: Flower's clipping divides by an update's norm.
_NEARLY_ZERO = 1e-18


class SummedSession(Session):
    def aggregate_train(
        self,
        own: Aggregate,
        fedavg: Aggregate,
        server_round: int,
        replies: Iterable[Message],
        failures: Sequence[str] = (),
    ) -> Outcome:
        if self._is_past(server_round):
            return None, None
        replies, uploads, size = self._uploads(list(replies), failures)
        clients = [self.exchange.roster.id_of(node) for node in uploads]
        if not self.privacy.central:
            if uploads:
                mean = self._vector(next(iter(uploads.values())))
                self.server.receive_mean(clients, mean, upload_bytes=size)
            return self._aggregate(own, fedavg, replies)
        with self._noise_sized_for(len(uploads)):
            noised, metrics = self._noised_mean(own, replies, uploads)
            noise = self.privacy.noise
        if noised is not None:
            self.server.receive_mean(clients, noised, noise=noise, upload_bytes=size)
        self.server.aggregate()
        if noised is None:
            return None, metrics
        self.handed = self.arrays()
        return self.arrays(), metrics

    def halt(self) -> None:
        """The secure workflow has ended the round without a sum."""
        self.exchange.gather([], ["Too few nodes finished secure aggregation; see their logs."])
        self.server.aggregate()

    def _noise_sized_for(self, count: int) -> AbstractContextManager[None]:
        """One node moves a mean of fewer further. With an accountant, Flower skips the round."""
        wrapper = self.privacy.wrapper
        is_short = wrapper is not None and 0 < count < wrapper.num_sampled_clients
        if not is_short or getattr(wrapper, "accountant", None) is not None:
            return nullcontext()
        log(INFO, "FedAHP: only %d nodes are in the mean, so the noise is sized for those", count)
        return shadowed(wrapper, num_sampled_clients=count)

    def _notes(self, train: bool) -> dict[str, Any]:
        if train:
            self._bound = self.privacy.client_bound
        ours = {"secure": self.privacy.secure, "bound": self._bound} if train else {}
        return super()._notes(train) | ours

    def _uploads(
        self, replies: list[Message], failures: Sequence[str]
    ) -> tuple[list[Message], dict[int, bytes], int]:
        """The replies, each node's vector as bytes, and how many bytes one took on the way."""
        if self.privacy.secure:  # the workflow has put the mean into each
            replies = [_enveloped(reply) for reply in replies]
        checked, uploads = [], {}
        for reply in self.exchange.gather(replies, failures):
            try:
                if reply.has_content():
                    self._vector(upload := upload_of(reply) or b"")
                    uploads[node_of(reply)] = upload
                checked.append(reply)
            except ahp.MessageError as error:
                self.exchange.leave_out(node_of(reply), str(error))
                checked.append(as_error(reply, str(error)))
        masked = _MASKED_BYTES * self.server.vector_layout.length if uploads else 0
        size = masked if self.privacy.secure else max(map(len, uploads.values()), default=0)
        return checked, uploads, size

    def _vector(self, upload: bytes) -> Vector:
        parts = self.server.vector_layout
        if self.privacy.secure:
            return parts.checked(np.frombuffer(upload, np.float64, len(upload) // 8))
        return clipped(parts.checked(read_vector(upload, parts.length)), self._bound)

    def _noised_mean(
        self, own: Aggregate, replies: list[Message], uploads: dict[int, bytes]
    ) -> tuple[Vector | None, Any]:
        """What the strategy makes of the vectors; or of whole models, if it might need those."""
        if not uploads:
            return None, own(replies)[1]
        as_record = _as_record if self.privacy.takes_vectors else self._as_model
        opened = [
            with_arrays(reply, as_record(self._vector(uploads[node_of(reply)])))
            if reply.has_content()
            else reply
            for reply in replies
        ]
        if not self.privacy.takes_vectors:
            result, metrics = own(opened)
            return None if result is None else self._from_model(result), metrics
        origin = [np.zeros(self.server.vector_layout.length)]  # updates are measured from here
        with shadowed(
            self.privacy.wrapper, current_arrays=ArrayRecord(origin), current_round_params=origin
        ):
            result, metrics = own(opened)
        return None if result is None else result.to_numpy_ndarrays()[0], metrics

    def _as_model(self, vector: Vector) -> ArrayRecord:
        return self._padded(model_after(self.server, vector))

    def _from_model(self, result: ArrayRecord) -> Vector:
        state, parts = fitted(result, self._naming, self._run.layout), self.server.vector_layout
        if state is None or any(part.slot.name not in state for part in parts.parts):
            raise ahp.UsageError(
                "The strategy's aggregate has other keys or shapes than the model, so we cannot "
                'publish it. Return the model, or set fedahp-method = "off".'
            )
        return vector_to(self.server, state)


def _as_record(vector: Vector) -> ArrayRecord:
    return ArrayRecord([vector if vector.any() else vector + _NEARLY_ZERO])


def _enveloped(reply: Message) -> Message:
    for key, record in list(reply.content.array_records.items()):
        arrays = [array.astype(np.float64).tobytes() for array in record.to_numpy_ndarrays()]
        reply.content[key] = envelope.as_record(b"".join(arrays))
    return reply
