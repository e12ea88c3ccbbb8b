"""Tensors that are made when read must look like plain dicts to plugins, and save memory."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import fedahp_plugins as ahp
from fedahp_plugins.codec import heap
from fedahp_plugins.codec.lazy import Lazy, by_name, peek, view
from fedahp_plugins.codec.packing import pack, pack_in_parts, unpack
from fedahp_plugins.policies.counter import _Count
from tests import support

PLAIN = {"a": torch.ones(2), "b": torch.zeros(3)}


@pytest.mark.parametrize(
    "read",
    [
        dict,
        copy.deepcopy,
        lambda d: d.copy(),
        lambda d: {**d},
        lambda d: d | {},
        lambda d: {} | d,
        lambda d: dict(d.items()),
        lambda d: dict(zip(d, d.values(), strict=True)),
        lambda d: {name: d.get(name) for name in d},
        lambda d: {name: d.setdefault(name) for name in d},
        lambda d: {name: d.pop(name) for name in "ab"},
        lambda d: dict([d.popitem(), d.popitem()]),
        lambda d: pickle.loads(pickle.dumps(d)),
        lambda d: unpack(pack(d)),
    ],
)
def test_every_way_to_read_a_dict_gives_the_tensors(read):
    support.assert_same(read(Lazy(PLAIN, PLAIN.get)), PLAIN)


def test_a_read_keeps_its_tensor_and_a_peek_does_not():
    tensors = Lazy(PLAIN, lambda name: PLAIN[name].clone())
    assert peek(tensors, "a") is not peek(tensors, "a")
    assert tensors["a"] is peek(tensors, "a")


def test_reading_the_first_weights_does_not_keep_them():
    weights = support.server(support.mlp(64)).run.weights
    assert weights["0.weight"] is not weights["0.weight"]
    support.assert_same(view(weights), weights)


def test_a_stream_can_be_read_in_any_order_and_again():
    make = by_name(lambda: iter(PLAIN.items()))
    assert all(make(name) is PLAIN[name] for name in "baab")


def test_deltas_that_a_plugin_keeps_do_not_follow_the_model():
    seen = []

    class Keep:
        @ahp.hookimpl
        def on_broadcast(self, broadcast):
            broadcast.settings["Keep"] = None

        @ahp.hookimpl
        def on_client_update(self, update, state):
            seen.append(state.get("last"))
            state["last"] = update.deltas

    server, client = support.server(plugins=[Keep], method="fedavg"), ahp.Client(0, [Keep])
    for _ in range(2):
        server.begin_round([0])
        trained = {name: w + 1 for name, w in client.receive(server.send(0)).items()}
        server.receive(0, client.send(trained, num_examples=1))
        trained["0.bias"] += 100
        server.end_round()
    torch.testing.assert_close(seen[1]["0.bias"], torch.ones(24))


@pytest.mark.parametrize("distinct", [3, 50])
def test_a_count_from_packed_masks_is_exactly_the_running_sum(distinct):
    torch.manual_seed(0)
    masks = [None, *(torch.rand(5, 7) < 0.5 for _ in range(distinct))]
    count, expected = _Count(torch.zeros(5, 7)), torch.zeros(5, 7)
    for number, share in enumerate(torch.rand(120).tolist()):
        mask = masks[number % len(masks)]
        count.add(mask, share)
        expected += share if mask is None else mask * share
    assert torch.equal(count.total(), expected)


def test_packing_in_parts_gives_the_same_bytes():
    sizes = [0, 1, 2**16 - 1, 2**16, 2**16 + 1]
    value = {
        "tensors": [torch.ones(size, dtype=torch.int8) for size in sizes],
        7: {"strided": torch.randn(300, 200).T, "rest": [[1, 0.1], (b"x", None)]},
    }
    assert b"".join(pack_in_parts(value)) == pack(value)


def test_an_old_model_is_freed_without_a_collection():
    federation = support.federation()
    federation.round([0, 1], support.train)
    old = weakref.ref(federation.server.run.weights["0.weight"])
    gc.disable()
    try:
        federation.round([0, 1], support.train)
        assert old() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saving_memory_on_a_large_model_changes_no_weight(dtype, monkeypatch, tmp_path):
    def trained():
        torch.manual_seed(0)
        layers = torch.nn.Linear(8, 8000), torch.nn.ReLU(), torch.nn.Linear(8000, 3)
        model = torch.nn.Sequential(*layers).to(dtype)
        server, clients = ahp.Server(model, (support.X.to(dtype),)), [ahp.Client(), ahp.Client()]
        for number in range(5):
            server.begin_round(range(2))
            for name, client in enumerate(clients):
                state = client.receive(server.send(name))
                moved = {n: w + 0.003 * torch.randn_like(w) for n, w in state.items()}
                server.receive(name, client.send(moved, num_examples=1))
            server.end_round()
            if number == 2:
                assert server.run.quantised.walk
                assert server.prune(0.1)
                server.save(tmp_path / "checkpoint")
                server.restore(tmp_path / "checkpoint")
        return dict(server.run.weights)

    small = trained()
    monkeypatch.setattr(heap, "_LARGE_MODEL", 0)
    support.assert_same(trained(), small)
