"""Seeded property tests of the lossless coder."""

import tracemalloc
import zlib

import numpy as np
import pytest

import fedahp_plugins as ahp
from fedahp_plugins.codec.entropy import Reader, Sparse, Writer

#: Each draws `size` integers.
KINDS = {
    "rare": lambda rng, size: rng.choice([0, 1, -1], size, p=[0.998, 0.001, 0.001]),
    "sparse": lambda rng, size: rng.normal(0, 0.3, size).round(),
    "half": lambda rng, size: rng.normal(0, 0.7, size).round(),
    "4 bits": lambda rng, size: rng.normal(0, 4, size).round(),
    "10 bits": lambda rng, size: rng.normal(0, 250, size).round(),
    "five values": lambda rng, size: rng.integers(-2, 3, size),
    "uniform": lambda rng, size: rng.integers(-100, 101, size),
    "signs": lambda rng, size: rng.choice([-1, 1], size),
    "heavy tail": lambda rng, size: rng.standard_cauchy(size).clip(-(2**31) + 1, 2**31 - 1).round(),
    "bursts": lambda rng, size: rng.integers(-1, 2, size) * (np.arange(size) % 700 < 30),
    "one giant": lambda rng, size: np.where(np.arange(size) == size // 2, 1 - 2**31, 1),
}


def draw(kind, size):
    return KINDS[kind](np.random.default_rng(size), size).astype(np.int32)


def coded(array, base=None):
    writer = Writer()
    writer.integers(array, base)
    return writer.finish()


@pytest.mark.parametrize("seed", range(30))
def test_whatever_is_written_reads_back(seed):
    rng = np.random.default_rng(seed)
    writer, arrays = Writer(), []
    for _ in range(6):
        size = int(rng.choice([0, 1, 2, 100, 5000, 40_000]))
        reach = int(rng.choice([1, 3, 127, 128, 40_000, 2**31 - 1]))
        array = rng.integers(-reach, reach + 1, size) * (
            rng.random(size) < rng.choice([0, 0.01, 0.6, 1])
        )
        arrays.append((array, int(rng.integers(2 ** int(rng.integers(1, 41))))))
        writer.integers(array)
        writer.number(arrays[-1][1])
        writer.flags(array > 0)
        writer.raw(array.astype(np.float32), compress=seed % 3 > 0)
    reader = Reader(writer.finish() + bytes(seed % 4))
    for array, number in arrays:
        assert np.array_equal(reader.integers(len(array)), array)
        assert reader.number() == number
        assert np.array_equal(reader.flags(len(array)), array > 0)
        assert np.array_equal(reader.raw(len(array), np.dtype("f4")), array.astype(np.float32))


@pytest.mark.parametrize("kind", KINDS)
def test_arrays_of_any_length_read_back(kind):
    for size in *range(20), 95, 96, 97, 98, 255, 256, 257, 1001, 9999, 32_767, 32_768:
        array = draw(kind, size)
        assert np.array_equal(Reader(coded(array)).integers(size), array)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32])
@pytest.mark.parametrize("size", [3, 300, 40_000])
def test_the_ends_of_a_type_read_back(dtype, size):
    array = np.resize(np.array([np.iinfo(dtype).min, 0, np.iinfo(dtype).max], dtype), size)
    assert np.array_equal(Reader(coded(array)).integers(size), array)


def test_every_choice_reads_back_and_no_other_is_taken():
    choices = [(value, among) for among in range(1, 70) for value in range(among)]
    writer = Writer()
    for value, among in choices:
        writer.choice(value, among)
    reader = Reader(writer.finish())
    assert [(reader.choice(among), among) for _, among in choices] == choices
    for value in -1, 5:
        with pytest.raises(ValueError, match="5 choices"):
            writer.choice(value, 5)


@pytest.mark.parametrize("seed", range(20))
def test_long_lists_of_changes_read_back_with_or_without_their_base(seed):
    rng = np.random.default_rng(seed)
    size, reach = int(rng.choice([30_000, 400_000])), int(rng.choice([1, 2, 200, 2**31 - 1]))
    array = rng.integers(-reach, reach + 1, size) * (rng.random(size) < rng.choice([0.05, 0.45]))
    for start in 0, *rng.integers(size, size=4):
        array[start : start + rng.choice([254, 255, 256, 510, 3000])] = 0
    base = rng.integers(-2, 3, size) * (seed % 4 > 1) if seed % 4 else None
    writer = Writer()
    writer.integers(array, base)
    writer.number(seed)
    reader = Reader(writer.finish())
    assert np.array_equal(reader.integers(size, base), array)
    assert reader.number() == seed


@pytest.mark.parametrize("size", [8000, 800_000])
def test_changes_that_lead_back_to_zero_need_no_signs(size):
    rng = np.random.default_rng(0)
    base = rng.choice([-1, 1], size)
    change = -base * (rng.random(size) < 0.1)
    saved = 8 * (len(coded(change)) - len(coded(change, base)))
    assert saved == pytest.approx(np.count_nonzero(change), abs=64)


@pytest.mark.parametrize("count", [1, 50, 500])
def test_gaps_reach_across_the_largest_tensors(count):
    positions, writer = np.array([*range(5, 5 + count), 2**33 - 1]), Writer()
    writer.sparse(Sparse(2**33, positions, np.full(count + 1, -7)))
    assert np.array_equal(Reader(writer.finish()).sparse(2**33).positions, positions)


def entropy(array):
    counts = np.unique(array, return_counts=True)[1]
    return -counts @ np.log2(counts / len(array))


@pytest.mark.parametrize("share", [0.0001, 0.001, 0.02, 0.3])
def test_sparse_signs_cost_their_entropy(share):
    rng = np.random.default_rng(0)
    array = rng.choice([0, 1, -1], 500_000, p=[1 - share, share / 2, share / 2])
    assert 8 * len(coded(array)) < 1.02 * entropy(array) + 100


@pytest.mark.parametrize("kind", KINDS)
def test_any_distribution_costs_little_over_its_entropy(kind):
    array = draw(kind, 30_000)
    signs = np.count_nonzero(array)
    assert 8 * len(coded(array)) < 1.05 * (entropy(np.abs(array)) + signs) + 100


def test_a_small_message_has_next_to_no_overhead():
    writer = Writer()
    for _ in range(8):
        writer.integers(np.zeros(100, np.int8))
    assert len(writer.finish()) == 1


def test_the_bytes_are_the_same_everywhere():
    """Of lists that zstd has no part in: its releases may differ in how they write."""
    writer = Writer()
    for size, every, reach in (50, 3, 9), (250, 1, 300), (2000, 11, 2), (30_000, 150, 1):
        noise = np.array([zlib.crc32(b"%d" % (n * n)) for n in range(size)], np.int64)
        writer.integers((noise % every == 0) * (noise // 1000 % (2 * reach + 1) - reach))
    assert zlib.crc32(writer.finish()) == 545844165


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [60, 3000, 30_000])
def test_damage_gives_an_array_or_our_error_in_bounded_memory(kind, size):
    rng, data = np.random.default_rng(0), coded(draw(kind, size))
    with pytest.raises(ahp.MessageError):
        Reader(data[:-1]).integers(size)
    tracemalloc.start()
    try:
        for _ in range(40):
            mutant = bytearray(data + bytes(rng.choice([0, 100_000])))
            place = rng.integers(min(len(data), rng.choice([4, 40, 10**9])))
            mutant[place : place + 1] = rng.bytes(rng.choice([1, 1, 6]))
            try:
                assert Reader(mutant).integers(size).shape == (size,)
            except ahp.MessageError:
                continue
        assert tracemalloc.get_traced_memory()[1] < 1e6 + 200 * size
    finally:
        tracemalloc.stop()
