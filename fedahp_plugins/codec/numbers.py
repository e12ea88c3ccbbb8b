"""Lists of non-negative numbers, and sets of positions, in Golomb codes chosen for each list.

A short list is in Rice's code. For a long one, a code cuts the numbers into buckets, and the list
travels as all its buckets, in unary, and then all its offsets in them, so that neither side needs a
loop. Where unary fits badly, the buckets go through zstd's Huffman coder. A list that is mostly
zeros travels without them.
"""

from __future__ import annotations

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedahp_plugins.codec.bits import BitReader, BitWriter, Ints, damaged

__all__ = ["Ints", "gaps_before", "read_gaps", "read_numbers", "write_gaps", "write_numbers"]

_LIMIT = 1 << 33
#: Up to this length, a loop is faster than numpy's calls.
_SHORT = 96
#: A code is a shape and an order, which is the width of its first offsets. A shape gives the
#: buckets for each octave, from Rice's code to Exp-Golomb, and whether zero has one of its own.
_SHAPES = (4, False), (2, False), (1, False), (2, True)
_ORDERS = 32
_CHOSEN, _WITHOUT_ZEROS, _HUFFMAN, _HUFFMAN_PAIRS = range(4)
#: The code that has two buckets to an octave from zero up, and the length that can repay a table.
_FOR_HUFFMAN, _HUFFMAN_FROM = 1, 256
#: With no more buckets than this, zstd would take chance for repeats, so they go two to a byte.
_FEW_BUCKETS = 4
#: The bits that name a code, and about those that a zstd frame's length and alignment take.
_NAME_BITS, _FRAME_BITS = 9, 20


class _Code(NamedTuple):
    starts: Ints
    widths: Ints
    bucket_of_bin: Ints


def write_numbers(writer: BitWriter, values: Ints) -> None:
    """At least one value, each below 2**33."""
    if len(values) > _SHORT:
        _write_long(writer, values, 0)
        return
    listed = values.tolist()
    without_zeros = _is_mostly(listed.count(0), len(listed))
    writer.field(without_zeros, 1)
    if without_zeros:
        _write_without_zeros(writer, values)
        return
    order = _order(len(listed), sum(listed))
    writer.field(1 << order, order + 1)
    writer.rice(listed, order)


def read_numbers(reader: BitReader, count: int) -> Ints:
    if count > _SHORT:
        return _read_long(reader, count, 0)
    if reader.field(1):
        return _read_without_zeros(reader, count)
    for order in range(_ORDERS):
        if reader.field(1):
            return np.array(reader.rice(count, order), np.int64)
    raise damaged("a number is out of range")


def write_gaps(writer: BitWriter, positions: Ints, size: int) -> None:
    """Ascending positions, whose count the reader knows. Of over half, the others are coded."""
    count = len(positions)
    if count in (0, size):
        return
    if 2 * count > size:
        write_gaps(writer, _others(positions, size), size)
    elif count > _SHORT:
        _write_long(writer, gaps_before(positions), _order(count, size - count))
    else:
        gaps = [after - before - 1 for before, after in pairwise([-1, *positions.tolist()])]
        writer.rice(gaps, _order(count, size - count))


def read_gaps(reader: BitReader, count: int, size: int) -> Ints:
    if count > size:
        raise damaged("a tensor has more entries than places")
    if count in (0, size):
        return np.arange(count)
    if 2 * count > size:
        return _others(read_gaps(reader, size - count, size), size)
    order = _order(count, size - count)
    gaps = _read_long(reader, count, order) if count > _SHORT else reader.rice(count, order)
    positions: Ints = np.add.accumulate(gaps, dtype=np.int64) + np.arange(count)
    if not 0 <= positions[-1] < size:
        raise damaged("an entry lies outside its tensor")
    return positions


def gaps_before(positions: Ints) -> Ints:
    gaps = positions.astype(np.int64)
    gaps[1:] -= positions[:-1] + 1
    return gaps


def _others(positions: Ints, size: int) -> Ints:
    absent = np.ones(size, bool)
    absent[positions] = False
    return absent.nonzero()[0]


def _order(count: int, total: int) -> int:
    """The best Rice code for a geometric distribution: 2**order is about the mean, or under it."""
    return min(max((total + count // 2) * 24 // (25 * count), 1).bit_length(), _ORDERS) - 1


def _is_mostly(zeros: int, count: int) -> bool:
    """Unary spends a bit on each value, which is too much from the golden ratio on."""
    return count > 8 and zeros > 0.618 * count


def _write_without_zeros(writer: BitWriter, values: Ints) -> None:
    places = (values != 0).nonzero()[0]
    writer.choice(len(places), len(values) // 2)
    write_gaps(writer, places, len(values))
    rest = values[places] - 1
    more = bool(np.count_nonzero(rest))
    writer.field(more, 1)
    if more:
        write_numbers(writer, rest)


def _read_without_zeros(reader: BitReader, count: int) -> Ints:
    places = read_gaps(reader, reader.choice(max(count // 2, 1)), count)
    values = np.zeros(count, np.int64)
    values[places] = read_numbers(reader, len(places)) + 1 if reader.field(1) and len(places) else 1
    return values


def _write_long(writer: BitWriter, values: Ints, order: int) -> None:
    """Rice's code of this `order` is the one that the reader expects."""
    bins = _bins(values)
    counts = np.bincount(bins)
    if _is_mostly(int(counts[0]), len(values)):
        writer.field(2 * _WITHOUT_ZEROS + 1, 3)
        _write_without_zeros(writer, values)
        return
    # These sums are of whole numbers, and so exact in any order.
    costs = counts.astype(np.float64).dot(_lengths()[: len(counts)])
    expected = order * len(_SHAPES)
    costs[expected] -= _NAME_BITS
    name = int(costs.argmin())
    as_if_by_chance = order > 0 and name == expected
    worth_a_try = len(values) >= _HUFFMAN_FROM and not as_if_by_chance
    if worth_a_try and _write_huffman(writer, bins, counts, costs[name]):
        code = _code(_FOR_HUFFMAN)
        buckets = code.bucket_of_bin.take(bins)
    else:
        code = _code(name)
        buckets = code.bucket_of_bin.take(bins)
        if name == expected:
            writer.field(0, 1)
        else:
            writer.field(2 * _CHOSEN + 1, 3)
            writer.choice(name, _ORDERS * len(_SHAPES))
        writer.unary(buckets)
    if code.widths[code.bucket_of_bin[len(counts) - 1]]:
        writer.fields(values - code.starts.take(buckets), code.widths.take(buckets))


def _write_huffman(writer: BitWriter, bins: Ints, counts: Ints, rival_bits: float) -> bool:
    """Write the list's buckets as a zstd frame, if the list is then shorter."""
    code = _code(_FOR_HUFFMAN)
    used = code.bucket_of_bin[: len(counts)]
    symbols, in_pairs = used.astype(np.uint8).take(bins), used[-1] < _FEW_BUCKETS
    if in_pairs:
        symbols, seconds = symbols[::2], symbols[1::2]
        symbols[: len(seconds)] += _FEW_BUCKETS * seconds
    frame = writer.deflate(symbols.tobytes())
    if 8 * len(frame) + counts.dot(code.widths.take(used)) + _FRAME_BITS >= rival_bits:
        return False
    writer.field(2 * (_HUFFMAN_PAIRS if in_pairs else _HUFFMAN) + 1, 3)
    writer.blob(frame)
    return True


def _read_long(reader: BitReader, count: int, order: int) -> Ints:
    mode = reader.field(2) if reader.field(1) else None
    if mode == _WITHOUT_ZEROS:
        return _read_without_zeros(reader, count)
    buckets: Ints
    if mode == _HUFFMAN:
        code, buckets = _code(_FOR_HUFFMAN), reader.raw(count, np.dtype("u1")).astype(np.intp)
    elif mode == _HUFFMAN_PAIRS:
        seconds, firsts = np.divmod(reader.raw(-(-count // 2), np.dtype("u1")), _FEW_BUCKETS)
        code, buckets = _code(_FOR_HUFFMAN), np.stack([firsts, seconds], 1).ravel()[:count]
    else:
        name = order * len(_SHAPES) if mode is None else reader.choice(_ORDERS * len(_SHAPES))
        code = _code(name)
        buckets = reader.unary(count, len(code.starts))
    try:
        starts, widths = code.starts.take(buckets), code.widths.take(buckets)
    except IndexError:
        raise damaged("a number is out of range") from None
    starts += reader.fields(widths)
    return starts


def _bins(values: Ints) -> Ints:
    """Four to an octave: a float's exponent and first two fraction bits, which needs no search."""
    bins = np.add(values, 0.5, dtype=np.float64).view(np.int64)
    bins >>= 50
    bins -= 4 * 1022
    return bins


@cache
def _code(name: int) -> _Code:
    order, shape = divmod(name, len(_SHAPES))
    per_octave, zero_apart = _SHAPES[shape]
    edges = [0, 1] if zero_apart and order else [0]
    edges.append(1 << order)
    while edges[-1] < _LIMIT:
        edges.append(edges[-1] + max(1 << order, (1 << edges[-1].bit_length() - 1) // per_octave))
    starts = np.array(edges[:-1], np.int64)
    widths = np.array([(end - start - 1).bit_length() for start, end in pairwise(edges)], np.int64)
    every_bin = np.arange(_bins(np.array([_LIMIT]))[0])
    return _Code(starts, widths, np.searchsorted(_bins(starts), every_bin, "right") - 1)


@cache
def _lengths() -> NDArray[np.float64]:
    """The bits that a value takes, by bin and by code. No bin lies across two buckets."""
    codes = map(_code, range(_ORDERS * len(_SHAPES)))
    lengths = [code.bucket_of_bin + 1 + code.widths[code.bucket_of_bin] for code in codes]
    return np.stack(lengths, axis=1).astype(np.float64)
