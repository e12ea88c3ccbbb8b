"""Damage that keeps a right checksum: a reader gives a value or our error, in bounded memory."""

import random
import tracemalloc
import zlib

import pytest
import torch

import fedahp_plugins as ahp
from fedahp_plugins.codec.layout import Layout, Slot
from fedahp_plugins.protocol.layouts import pack_names
from fedahp_plugins.protocol.messages import DownloadHeader
from tests import support


def resealed(data):
    return bytes(data) + zlib.crc32(bytes(data)).to_bytes(4, "little")


def mutants(message, count=300):
    chance = random.Random(0)
    for _ in range(count):
        data = bytearray(message[:-4])
        for _ in range(chance.choice([1, 1, 3])):
            place = chance.randrange(3, max(4, min(len(data), chance.choice([80, 400, 10**9]))))
            length = chance.choice([0, 1, 1, 1, 9])
            data[place : place + chance.choice([length, length, 0, 5])] = chance.randbytes(length)
        yield resealed(data)


@pytest.fixture(autouse=True)
def memory_cap():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6


@pytest.fixture(params=["fedahp", "fedahp-paper", "stc"])
def mid_run(request):
    server = support.server(support.mlp(200, norm=True), method=request.param)
    clients = {0: ahp.Client(), 1: ahp.Client()}
    support.play(server, clients, lambda _: 0.5, support.mlp(norm=True))
    return server, clients[0]


def survivors(message, read, count=300):
    refused = 0
    for mutant in mutants(message, count):
        try:
            read(mutant)
        except ahp.FedAHPError:
            refused += 1
    assert refused > count // 10


def test_uploads(mid_run):
    server, client = mid_run
    server.begin_round([0])
    upload = support.trained_upload(client, server.send(0), model=support.mlp(norm=True))
    exchanges = server._exchanges
    awaited = dict(exchanges._awaited)

    def read(mutant):
        exchanges._awaited, exchanges._uploads = dict(awaited), {}
        server.receive(0, mutant)
        assert all(d.isfinite().all() for d in next(exchanges.updates()).deltas.values())

    survivors(upload, read, 150)


def test_downloads_and_client_states(mid_run):
    server, client = mid_run
    server.begin_round([0, "new"])
    state = client.to_bytes()
    survivors(server.send(0), lambda mutant: ahp.Client.from_bytes(state).receive(mutant), 100)
    survivors(server.send("new"), lambda mutant: ahp.Client().receive(mutant), 100)
    survivors(state, ahp.Client.from_bytes, 100)


def test_downloads_with_long_lists_of_changes():
    model = torch.nn.Linear(400, 300)
    server, client = ahp.Server(model, (torch.ones(1, 400),)), ahp.Client()
    for _ in range(2):
        server.begin_round([0])
        moved = {n: w + torch.randn_like(w) for n, w in client.receive(server.send(0)).items()}
        server.receive(0, client.send(moved, num_examples=1))
        server.end_round()
    server.begin_round([0])
    state = client.to_bytes()
    survivors(server.send(0), lambda mutant: ahp.Client.from_bytes(state).receive(mutant), 100)


def test_checkpoints(mid_run, tmp_path):
    server, path = mid_run[0], tmp_path / "checkpoint"
    server.save(path)

    def read(mutant):
        path.write_bytes(mutant)
        server.restore(path)

    survivors(path.read_bytes(), read, 100)


def test_a_small_message_cannot_claim_a_huge_model():
    names = pack_names(Layout([Slot("w", (2**20, 2**20), torch.float32, "trained")]))
    download = DownloadHeader(b"123456", 1, 0, None, False, 0, None, names, b"", {}).seal()
    with pytest.raises(ahp.MessageError, match="too large"):
        ahp.Client().receive(download)


def test_another_format_version_is_named_beside_ours():
    server = support.server()
    server.begin_round([0])
    data = bytearray(server.send(0)[:-4])
    data[2] = 7
    with pytest.raises(ahp.MessageError, match=r"version 7.*version 3"):
        ahp.Client().receive(resealed(data))
