"""The envelope of every message and stored state: magic, version, kind, header, body, checksum."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, BinaryIO

from fedahp_plugins.codec.entropy import damaged, read_varint, varint
from fedahp_plugins.codec.packing import pack, pack_in_parts, unpack, unpack_from
from fedahp_plugins.errors import FedAHPError, MessageError

MAGIC = b"\xa4H"
#: What is stored opens in any version up to this. A message must have this very one.
FORMAT_VERSION = 3


class Kind(IntEnum):
    DOWNLOAD = 1
    BUNDLE = 2
    UPLOAD = 3
    SCORE = 4
    PREVIEW = 5
    REVISION = 6
    CLIENT_STATE = 7
    CHECKPOINT = 8
    GREETING = 9


def seal(kind: Kind, header: Any, body: bytes = b"") -> bytes:
    return b"".join(seal_in_parts(kind, header, body))


def seal_in_parts(kind: Kind, header: Any, body: bytes = b"") -> list[bytes | memoryview]:
    """A frame to write to a file without a copy of its tensors."""
    stored = kind in (Kind.CLIENT_STATE, Kind.CHECKPOINT)
    packed = [*pack_in_parts(header)] if stored else [pack(header, single_floats=True)]
    parts = [MAGIC + bytes([FORMAT_VERSION, kind]) + varint(sum(map(len, packed))), *packed, body]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return [*parts, checksum.to_bytes(4, "little")]


def unseal(data: bytes, *expected: Kind, stored: bool = False) -> tuple[Kind, Any, memoryview]:
    """The kind, header and body of an intact frame of an expected kind."""
    kind, start, length = _check(data, expected, stored)
    rest = memoryview(data)[start:-4]
    with reading():
        return kind, unpack(rest[:length]), rest[length:]


def unseal_file(file: BinaryIO, *expected: Kind) -> Any:
    """The header. The file is read twice, so that its bytes and its tensors are not both held."""
    _, start, length = _check(file.read(), expected, stored=True)
    file.seek(start)
    with reading():
        return unpack_from(file, length)


def _check(data: bytes, expected: tuple[Kind, ...], stored: bool) -> tuple[Kind, int, int]:
    """The frame's kind, where its header starts, and how long that is."""
    wanted = expected[0].name.lower().replace("_", " ")
    if not isinstance(data, bytes | bytearray | memoryview) or data[:2] != MAGIC:
        raise MessageError(
            f"This {type(data).__name__} is no FedAHP {wanted}: it does not start as one. "
            "Check that the other side runs FedAHP, and pass its bytes on unchanged."
        )
    view = memoryview(data)
    if len(view) < 9 or zlib.crc32(view[:-4]) != int.from_bytes(view[-4:], "little"):
        raise damaged("its checksum is wrong, so it was cut short or altered on the way")
    if not (1 if stored else FORMAT_VERSION) <= view[2] <= FORMAT_VERSION:
        raise MessageError(
            f"This {wanted} has format version {view[2]}, and this release reads version "
            f"{FORMAT_VERSION}. Install the same release of fedahp-plugins on both sides."
        )
    with reading():
        kind = Kind(view[3])
        if kind not in expected:
            raise MessageError(
                f"Expected a message of kind {expected[0].name}, but got {kind.name}. "
                "Pass each message to the method that is made for it."
            )
        length, rest = read_varint(view[4:-4])
        return kind, len(view) - 4 - len(rest), min(length, len(rest))


@contextmanager
def reading() -> Iterator[None]:
    """A frame with a right checksum can still hold nonsense: report that as damage too."""
    try:
        yield
    except FedAHPError:
        raise
    except Exception as error:
        raise damaged(f"its contents make no sense ({type(error).__name__}: {error})") from error
