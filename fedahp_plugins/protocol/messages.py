"""The headers of the messages. Each travels as a list of its fields, and is checked on arrival."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, TypeVar

from fedahp_plugins.codec.entropy import damaged
from fedahp_plugins.errors import MessageError
from fedahp_plugins.protocol.frame import Kind, reading, seal, unseal
from fedahp_plugins.values import ClientId

#: A run's id is 4 random bytes, and 2 more that change when its server restarts.
RUN_BYTES, LIFE_BYTES = 4, 2
_MAX_EXAMPLES = 2**53
_H = TypeVar("_H", bound="Header")


@dataclass(frozen=True)
class Header:
    kind: ClassVar[Kind]
    run: bytes
    round: int
    version: int
    client_id: ClientId | None

    def seal(self, body: bytes = b"") -> bytes:
        return seal(self.kind, [getattr(self, part.name) for part in fields(self)], body)

    @classmethod
    def unseal(cls: type[_H], data: bytes, stored: bool = False) -> tuple[_H, memoryview]:
        _, values, body = unseal(data, cls.kind, stored=stored)
        with reading():
            header = cls(*values)
            header.check()
        return header, body

    def check(self) -> None:
        _expect(self.run, bytes)
        _expect(self.round, int)
        _expect(self.version, int)
        _expect(self.client_id, str | int | None)


@dataclass(frozen=True)
class DownloadHeader(Header):
    kind = Kind.DOWNLOAD
    evaluate: bool
    seed: int
    #: The version that the client must hold; `ANY_VERSION`; or None if it needs none.
    base: int | None
    names: bytes | None
    selection: bytes | None
    settings: dict[str, Any]
    #: An `arrays.Form`.
    form: int = 0
    #: Whether later downloads build on the trained weights too.
    coded: bool = False
    wants_grad_norm: bool = False
    #: For each round in a subspace that the client missed: its number, selection and moves.
    moves: list[list[Any]] = field(default_factory=list)
    #: Plugins' per-weight tensors, by the name of each set.
    tensors: dict[str, bytes] = field(default_factory=dict)
    #: With `selection`, if the model has local layers: the positions that are left in those.
    local: bytes | None = None
    #: The low-rank parts of the tensors on a grid.
    factors: bytes | None = None
    #: Under local privacy, the upload must have nothing that was measured before the noise.
    noised: bool = False

    def check(self) -> None:
        super().check()
        _expect(self.local, bytes | None)
        _expect(self.factors, bytes | None)
        _expect(self.form, int)
        _expect_keys(self.tensors)
        _expect(self.seed, int)
        _expect(self.base, int | None)
        _expect_keys(self.settings)


#: As a base: any version with the same shape will do, since only the start is used.
ANY_VERSION = -1


@dataclass(frozen=True)
class RevisionHeader(Header):
    kind = Kind.REVISION
    settings: dict[str, Any]

    def check(self) -> None:
        super().check()
        _expect_keys(self.settings)


@dataclass(frozen=True)
class ScoreHeader(Header):
    kind = Kind.SCORE
    #: Whether the client still had an earlier download when this one came.
    remembered: bool
    num_examples: float
    metrics: dict[str, float]

    def check(self) -> None:
        super().check()
        if (
            type(self.num_examples) not in (int, float)
            or not 0 < self.num_examples <= _MAX_EXAMPLES
        ):
            raise MessageError(
                f"num_examples is {self.num_examples!r}, so this result cannot be weighted. "
                "Give the number of examples that the client used, or another weight above 0."
            )
        _expect_keys(self.metrics)
        for value in self.metrics.values():
            _expect(value, float)


@dataclass(frozen=True)
class UploadHeader(ScoreHeader):
    kind = Kind.UPLOAD
    loss: float | None
    grad_norm: float | None
    seconds: float
    rotation_seed: int
    notes: dict[str, Any]
    tensors: dict[str, bytes] = field(default_factory=dict)

    def check(self) -> None:
        super().check()
        _check_statistics(self.loss, self.grad_norm)
        _expect_keys(self.notes)
        _expect_keys(self.tensors)
        if not 0 <= self.seconds < math.inf:
            raise MessageError(f"seconds is {self.seconds}. Give the training time, or None.")


@dataclass(frozen=True)
class PreviewHeader(Header):
    kind = Kind.PREVIEW
    loss: float | None
    grad_norm: float | None

    def check(self) -> None:
        super().check()
        _check_statistics(self.loss, self.grad_norm)


def tensor_seed(run_seed: int, round_number: int, client_id: ClientId | None) -> int:
    """For the rotations of the plugins' tensors in a download."""
    return zlib.crc32(f"down/{run_seed}/{round_number}/{client_id}".encode())


def sender(reply: bytes) -> ClientId | None:
    """The id in an upload or score, for a host that does not say who sent it."""
    kind = unseal(reply, Kind.UPLOAD, Kind.SCORE)[0]
    return (UploadHeader if kind == Kind.UPLOAD else ScoreHeader).unseal(reply)[0].client_id


def _check_statistics(loss: float | None, grad_norm: float | None) -> None:
    if not (math.isfinite(loss or 0) and 0 <= (grad_norm or 0) < math.inf):
        raise MessageError(
            f"The loss is {loss} and the gradient norm {grad_norm}; NaN or infinity means that "
            "this client's training diverged. Lower its learning rate, or check its data."
        )


def _expect(value: object, kind: Any) -> None:
    if not isinstance(value, kind):
        raise damaged(f"a field of its header is a {type(value).__name__}")


def _expect_keys(mapping: dict[str, Any]) -> None:
    _expect(mapping, dict)
    for key in mapping:
        _expect(key, str)
