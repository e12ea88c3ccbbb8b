"""Every method, in the simulator and over gRPC."""

import pytest
import torch
from safetensors.torch import load_file

from fedahp_plugins.methods import METHODS
from tests.fedml import task
from tests.fedml.jobs import ROUNDS, Silos
from tests.hosts.methods import options_of

WHOLE = task.size(task.make_model())
OWN_PARTS = {"trainer": "Trainer", "aggregator": "Aggregator", "no_lingering": True}
#: With only some clients a round, cross-silo refuses the first two, and the last goes by rank.
EVERY_CLIENT = {"stc", "lotteryfl", "adaprunefl"}


def assert_as_the_plain_loop(programs, cohorts, clients, options):
    expected = task.plain_loop(cohorts, clients, None, with_loss=True, **options)
    for program in programs:
        torch.testing.assert_close(program.weights, expected, rtol=0, atol=0)


@pytest.mark.parametrize("method", METHODS)
def test_the_simulator_ends_as_the_plain_loop(simulate, method):
    options = options_of(method)
    job = simulate(options, OWN_PARTS, client_num_in_total=5, client_num_per_round=3)
    assert_as_the_plain_loop([job], [task.sampled(i, 5, 3) for i in range(ROUNDS)], 5, options)
    assert job.traced("report", "uploads") == [3] * ROUNDS


@pytest.mark.parametrize("method", METHODS)
def test_cross_silo_ends_as_the_plain_loop(launcher, tmp_path, method):
    options, clients = options_of(method), 2 if method in EVERY_CLIENT else 5
    server, *silos = Silos(launcher, tmp_path).start_all(
        options, OWN_PARTS, client_num_in_total=clients
    )
    cohorts = [task.sampled(max(index - 1, 0), clients, 2) for index in range(ROUNDS)]
    assert [silo.status for silo in silos] == [0, 0]
    sharing = [] if method == "lotteryfl" else silos  # its clients end with their own masks
    assert_as_the_plain_loop([server, *sharing], cohorts, clients, options)


def sizes(program, client=None):
    return [r["size"] for r in program.traced("train") if client in (None, r["client"])]


@pytest.mark.parametrize("options", [{"method": "adaprunefl"}, {"stragglers": True}])
def test_a_slow_client_in_the_simulator_trains_a_sub_model(simulate, options):
    app = OWN_PARTS | {"virtual_clock": True, "seconds": {0: 1, 1: 1, 2: 6}}
    job = simulate(options, app, client_num_in_total=3, client_num_per_round=3)
    assert job.weights["4.weight"].shape == (96, 8 * 36)
    assert sizes(job, 0) == sizes(job, 1) == job.traced("test", "size") == [WHOLE] * ROUNDS
    assert sizes(job, 2)[-1] < sizes(job, 2)[0] == WHOLE
    assert job.traced("report", "uploads") == [3] * ROUNDS
    assert job.traced("test", "accuracy")[-1] > 0.5


def test_in_the_simulator_a_slow_client_takes_fewer_steps_and_a_small_one_fits(simulate):
    app = OWN_PARTS | {"virtual_clock": True, "seconds": {0: 1, 1: 1, 2: 2}, "budgeted": True}
    options = {"stragglers": True, "max_parameters": {1: WHOLE // 2}}
    job = simulate(options, app, client_num_in_total=3, client_num_per_round=3)
    assert job.status == 0
    shares = [r["share"] for r in job.traced("steps") if r["client"] == 2]
    assert shares[-1] < shares[0] == 1
    assert sizes(job, 0) == sizes(job, 2) == [WHOLE] * ROUNDS
    assert max(sizes(job, 1)) <= WHOLE // 2
    assert job.traced("test", "accuracy")[-1] > 0.5


def test_clients_of_about_one_speed_train_the_whole_model(simulate):
    app = OWN_PARTS | {"virtual_clock": True, "seconds": {0: 1, 1: 1.1}}
    job = simulate({"stragglers": True}, app)
    assert_as_the_plain_loop([job], [[0, 1]] * ROUNDS, 2, {})
    assert sizes(job) == [WHOLE] * 2 * ROUNDS


def test_a_slow_process_trains_a_sub_model_whichever_client_it_serves(launcher, tmp_path):
    server, quick, slow = Silos(launcher, tmp_path).start_all(
        {"stragglers": True}, OWN_PARTS | {"seconds": {2: 2}}, client_num_in_total=5
    )
    for program in quick, slow:
        torch.testing.assert_close(program.weights, server.weights, rtol=0, atol=0)
    assert len(set(slow.traced("train", "client"))) > 1
    assert max(sizes(slow)[2:]) < sizes(slow)[0] == WHOLE
    assert server.traced("report", "uploads") == [2] * ROUNDS


def test_a_process_keeps_its_limit_and_its_budget_whichever_client_it_serves(launcher, tmp_path):
    options = {"stragglers": True, "max_parameters": {1: WHOLE // 2}}
    app = OWN_PARTS | {"seconds": {2: 1}, "budgeted": True}
    server, small, slow = Silos(launcher, tmp_path).start_all(options, app, client_num_in_total=5)
    assert [server.status, small.status, slow.status] == [0, 0, 0]
    assert max(sizes(small)) <= WHOLE // 2
    assert slow.traced("steps", "share")[-1] < 1
    assert server.traced("report", "uploads") == [2] * ROUNDS


def test_a_process_on_a_thin_link_gets_a_sub_model(launcher, tmp_path):
    silos = Silos(launcher, tmp_path, mbit={2: 0.6})
    server, quick, thin = silos.start_all({"method": "adaprunefl"}, OWN_PARTS, comm_round=3)
    for program in quick, thin:
        torch.testing.assert_close(program.weights, server.weights, rtol=0, atol=0)
    assert sizes(thin)[-1] < sizes(quick)[-1] == WHOLE


def test_the_final_model_is_exported(simulate, tmp_path):
    weights = simulate({"guard": False, "export": "final"}, {"prune_after": 2}).weights
    torch.testing.assert_close(load_file(tmp_path / "final/model.safetensors"), dict(weights))
    program = torch.export.load(tmp_path / "final/model.pt2").module()
    assert program(torch.zeros(3, 1, 6, 6)).shape == (3, 4)
