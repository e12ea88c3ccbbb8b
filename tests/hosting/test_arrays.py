"""A `Federation` with no module."""

import numpy as np
import pytest
import torch

import fedahp_plugins as ahp
from fedahp_loop import Federation

TARGET = np.random.default_rng(0).normal(size=(40, 30))
KINDS = {
    "numpy list": lambda: [np.zeros((40, 30)), np.zeros(3, np.float32)],
    "numpy mapping": lambda: {"w": np.zeros((40, 30), np.float32), "b": np.zeros(3)},
    "tensor list": lambda: [torch.zeros(40, 30), torch.zeros(3)],
    "tensor mapping": lambda: {"w": torch.zeros(40, 30), "b": torch.zeros(3)},
}


def keys(arrays):
    return list(arrays) if isinstance(arrays, dict) else [0, 1]


def step(array):
    change = (TARGET - np.asarray(array)) / 2
    return torch.tensor(change).float() if torch.is_tensor(array) else change.astype(array.dtype)


def in_place(_, arrays):
    weights = arrays[keys(arrays)[0]]
    weights += step(weights)
    return 10, None


def replacing(_, arrays):
    key = keys(arrays)[0]
    arrays[key] = arrays[key] + step(arrays[key])
    return 10, 0.5, {"accuracy": 0.1}


def returning(client, arrays):
    new = arrays.copy()
    return new, *replacing(client, new)[:2]


@pytest.mark.parametrize("train", [in_place, replacing, returning])
@pytest.mark.parametrize("kind", KINDS)
def test_arrays_train_and_keep_their_kind(kind, train):
    start = KINDS[kind]()
    federation = Federation(start)
    for _ in range(12):
        assert federation.round(range(4), train).uploads == 4
    final = federation.finish()
    assert type(final) is type(start)
    for key in keys(start):
        assert (type(final[key]), final[key].dtype) == (type(start[key]), start[key].dtype)
        assert not start[key].any()
    assert np.square(np.asarray(final[keys(start)[0]]) - TARGET).mean() < 0.1 * TARGET.var()


@pytest.mark.parametrize("kind", KINDS)
def test_local_arrays_stay_with_each_client(kind, tmp_path):
    own = keys(KINDS[kind]())[1]

    def train(client, arrays):
        arrays[own] += client
        return in_place(client, arrays)

    for _ in range(2):
        config = ahp.Config(local_keys=[str(own)], checkpoint=tmp_path / "a")
        federation = Federation(KINDS[kind](), config=config)
        federation.round([1, 2], train)
    assert [federation.site_model(c)[own].tolist() for c in (1, 2)] == [[2] * 3, [4] * 3]


def test_a_result_without_a_count_is_an_error():
    with pytest.raises(ahp.UsageError, match="num_examples"):
        Federation([np.zeros(3)]).round([0], lambda _, arrays: arrays)
