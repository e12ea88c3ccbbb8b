"""The codec ends where FedAvg does on jobs that bear little noise, and is thrifty on the others."""

import random

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import fedahp_plugins as ahp
from fedahp_loop import Federation
from tests import support
from tests.support import assert_same


def moved(change, rounds, weights=(1, 1), start=None, plugins=(), **options):
    """A run in which each client adds `change(client, matrix)` to one matrix."""

    def train(client, arrays):
        arrays["w"] += change(client, arrays["w"])
        return weights[client], None

    start = torch.randn(200, 200) if start is None else start
    run = Federation({"w": start}, None, ahp.Config(start="held", **options), plugins)
    return run, [run.round(range(len(weights)), train) for _ in range(rounds)]


def test_there_is_no_floor_under_a_job_that_converges():
    optimum = torch.randn(200, 200)
    run, _ = moved(lambda _, w: (optimum - w) / 2, 50)
    assert (run.model["w"] - optimum).std() < 1e-3


def test_noise_is_allowed_where_training_does_not_undo_it():
    def last_report(pull):
        optimum = torch.randn(200, 200)
        _, reports = moved(
            lambda _, w: pull * (optimum - w) + 1e-3 * torch.randn(200, 200), 25, [1] * 8, optimum
        )
        return reports[-1]

    careless, sensitive = last_report(0), last_report(0.5)
    assert careless.noise > 8 * sensitive.noise
    assert careless.saving > 150 > 3 * sensitive.saving


def test_compression_trades_noise_for_bytes():
    drift = 1e-3 * torch.randn(200, 200)
    fine, coarse = (moved(lambda *_: drift, 8, compression=c)[1][-1] for c in (0.1, 1))
    assert fine.noise < coarse.noise / 4
    assert fine.saving < coarse.saving / 2


def test_a_client_with_most_of_the_weight_sends_more_exactly():
    run, _ = moved(lambda *_: torch.randn(200, 200), 4, weights=(95, *[1] * 5))
    large, small, *_ = run.server.run.receipts
    assert large.bytes_up > 5 * small.bytes_up


@pytest.mark.parametrize("transposed", [False, True])
def test_rare_rows_and_columns_are_neither_dropped_nor_swamped(transposed):
    scales = 1 / torch.arange(1.0, 1001)[:, None]
    drift = scales * torch.randn(1000, 16)
    drift[900:] = 0
    shaped = drift.T.contiguous() if transposed else drift
    run, _ = moved(lambda *_: shaped, 6, start=-torch.ones_like(shaped) / 1000)
    learned = (run.model["w"].T if transposed else run.model["w"]) + 1 / 1000
    assert (learned - 6 * drift)[500:900].norm() < 0.2 * 6 * drift[500:900].norm()
    assert not learned[900:].any()


def test_a_tensor_that_hardly_moves_anywhere_stays_on_the_grid_where_that_is_free():
    """As in a convolution over a single pixel. A subspace would pay for all nine taps."""
    start = 0.003 * torch.randn(64, 256, 9)
    run, _ = moved(
        lambda *_: nn.functional.pad(1e-3 * torch.randn(64, 256, 1), (0, 8)), 3, [1] * 4, start
    )
    assert torch.equal(run.model["w"][..., 1:], start[..., 1:])


def test_a_tensor_enters_a_subspace_after_round_1_with_all_the_noise_that_it_bears():
    sizes = iter([0.5] * 4 + [1e-3] * 4)
    _, reports = moved(
        lambda *_: next(sizes) * torch.randn(400, 400), 2, [1] * 4, torch.randn(400, 400)
    )
    assert reports[0].noise < 1 < 20 < reports[1].noise


class Median:
    @ahp.hookimpl
    def on_aggregate(self, aggregation):
        models = torch.stack([model["w"] for _, model in aggregation.models()])
        aggregation.weights["w"] = models.median(0).values


def test_a_rule_that_reads_each_update_gets_them_finely_without_saying_so():
    drift, start = 1e-3 * torch.randn(200, 200), torch.randn(200, 200)

    def change(client, _):
        return 1e3 * torch.randn(200, 200) if client == 0 else drift

    run, _ = moved(change, 6, [1] * 15, start, [Median()])
    assert (run.model["w"] - start - 6 * drift).norm() < 0.1 * 6 * drift.norm()


def test_a_plugin_that_only_watches_costs_one_fine_round():
    class Watch:
        @ahp.hookimpl
        def on_aggregate(self, run, aggregation):
            run.say("watch", f"{len(aggregation.receipts)} uploads")

    _, reports = moved(lambda *_: 1e-3 * torch.randn(200, 200), 8, plugins=[Watch()])
    assert reports[-1].bytes_up < reports[0].bytes_up / 20


def test_a_first_update_that_is_tiny_beside_the_weights_is_sent_coarsely():
    (run, (tiny,)), (_, (large,)) = (
        moved(lambda *_, size=size: size * torch.randn(600, 600), 1, [1] * 4, torch.randn(600, 600))
        for size in (1e-3, 1)
    )
    assert tiny.bytes_up < large.bytes_up / 5
    assert run.server.run.quantised.walk


def test_clients_that_come_once_get_a_change_of_low_rank_in_far_fewer_bytes():
    def last_download(rank):
        torch.manual_seed(0)
        start = 1e-4 * torch.randn(300, 400)  # which leaves no room for a subspace's noise
        drift = 1e-3 * torch.randn(300, rank) @ torch.randn(rank, 400) / rank**0.5
        run = Federation({"w": start}, None, ahp.Config(start="held"))
        for first in range(0, 48, 4):
            report = run.round(
                range(first, first + 4), lambda _, a: ({"w": a["w"] + drift}, 1, None)
            )
        return report.bytes_down, (run.model["w"] - start - 12 * drift).norm() / (12 * drift).norm()

    (low, error), (full, _) = last_download(3), last_download(300)
    assert low < full / 2
    assert error < 0.2


def test_clients_that_come_once_get_a_change_that_turns_in_the_factors_alone():
    """Were its old directions left on the grid, this would take 2.7 MB."""
    torch.manual_seed(0)
    start, total = 1e-4 * torch.randn(300, 400), 0
    run = Federation({"w": start}, None, ahp.Config(start="held"))
    left, right = torch.randn(300, 8), 1e-3 * torch.randn(8, 400)
    for first in range(0, 160, 4):
        left = 0.9 * left + 0.44 * torch.randn(300, 8)
        total = total + (drift := left @ right)
        run.round(range(first, first + 4), lambda _, a, d=drift: ({"w": a["w"] + d}, 1, None))
    assert run.server.totals.bytes_down < 2.1e6
    assert (run.model["w"] - start - total).norm() < 0.25 * total.norm()


def test_training_that_drowns_its_start_in_noise_gets_little_more_from_us():
    """As DP-SGD does. Nothing undoes an error then, which must not pass for tolerance."""
    (_, drowned), (_, faint) = (
        moved(lambda *_, size=size: size * torch.randn(200, 200), 20, [1] * 8) for size in (1, 0.01)
    )
    assert drowned[-1].noise < 0.05 < 10 < faint[-1].noise


def test_a_rule_may_give_its_result_in_any_memory_format():
    class ChannelsLast:
        @ahp.hookimpl
        def on_aggregate(self, aggregation):
            new = aggregation.weights["w"]
            aggregation.weights["w"] = new.contiguous(memory_format=torch.channels_last)

    start = torch.randn(32, 32, 3, 3)
    drift = 1e-3 * torch.randn(32, 1, 1, 1) * torch.randn(32, 3, 3)
    run, _ = moved(lambda *_: drift, 3, start=start, plugins=[ChannelsLast()])
    assert run.server.run.quantised.factors
    assert (run.model["w"] - start - 3 * drift).norm() < 0.2 * 3 * drift.norm()


def wide(norm=False):
    torch.manual_seed(0)
    layers = nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 3)
    return nn.Sequential(*layers[:3], *[nn.BatchNorm1d(256)] * norm, *layers[3:])


def gently(client, model):
    inputs, labels = support.blobs(client)
    cross_entropy(model(inputs), labels).backward()
    torch.optim.SGD(model.parameters(), 0.03).step()
    return len(labels), None


@pytest.mark.parametrize("part", ["walk", "factors"])
@pytest.mark.parametrize("start", ["send", "held", "seed"])
def test_every_client_holds_the_servers_model_through_prunes_and_restarts(start, part, tmp_path):
    """A rule that reads each update keeps all tensors on the grid."""
    norm, options = part == "factors", {"aggregation": "updates"} if part == "factors" else {}

    class Undo:
        @ahp.hookimpl
        def on_prune(self, before, state):
            state["before"] = before

        @ahp.hookimpl
        def on_round_end(self, run, state):
            if undo := {9: run.roll_back, 17: run.regrow}.get(run.round):
                undo(state["before"], "a test")

    def make():
        path = tmp_path / "a"
        return support.server(
            wide(norm), [Undo], start=start, guard=False, checkpoint=path, **options
        )

    server, chance, local = make(), random.Random(0), wide(norm)
    stored = {name: ahp.Client(start=wide(norm)).to_bytes() for name in range(30)}
    for number in range(1, 22):
        cohort = [0, 1, chance.randrange(2, 4 if number % 3 else 30)]
        server.begin_round(cohort)
        for name in cohort:
            client = ahp.Client.from_bytes(stored[name], start=wide(norm))
            ahp.load_state_dict(local, client.receive(server.send(name)))
            if number > 1:
                assert_same(local.state_dict(), server.model.state_dict())
            local.zero_grad()
            count, _ = gently(name, local)
            server.receive(name, client.send(local.state_dict(), num_examples=count))
            stored[name] = client.to_bytes()
        assert server.end_round().bytes_down < 3 * 100_000
        if number in (6, 14):
            found = getattr(server.run.quantised, part)["2.weight"]
            assert (found.left if norm else found.integers).any()
            server.prune(0.25)
        if number == 12:
            server = make()
    assert support.accuracy(server.model) > 0.7


def test_a_wide_model_ends_at_fedavgs_loss_in_a_subspace():
    def final(method):
        run = support.federation(wide(), method=method, start="held")
        reports = [run.round([n % 6, 6 + n % 5, 11], gently) for n in range(40)]
        inputs, labels = support.blobs(999, 2000)
        return cross_entropy(run.model(inputs), labels).item(), reports[-1].saving

    (theirs, _), (ours, saving) = final("fedavg"), final("fedahp")
    assert ours < 1.02 * theirs
    assert saving > 100
