"""Which batches `budgeted` gives, however a loop calls it."""

from collections import Counter
from itertools import islice

import pytest
from torch.utils.data import DataLoader, IterableDataset

import fedahp_plugins as ahp
from fedahp_plugins.client.budget import Budget, applying
from tests import support


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(40))


SOURCES = {
    "list": lambda: list(range(40)),
    "generator": lambda: (number for number in range(40)),
    "keys": lambda: dict.fromkeys(range(40)).keys(),
    "loader": lambda: DataLoader(range(40)),
    "shuffled": lambda: DataLoader(range(40), shuffle=True),
    "unbatched": lambda: DataLoader(range(40), batch_size=None),
    "stream": lambda: DataLoader(Stream()),
}


def one_pass(batches, budget):
    with applying(budget):
        return [int(batch) for batch in ahp.budgeted(batches)]


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_share_is_given_and_every_batch_has_its_turn(source):
    budget = Budget(0.25)
    passes = [one_pass(source(), budget) for _ in range(40)]
    assert {len(set(batches)) for batches in passes} == {10}
    assert len(Counter(batch for batches in passes for batch in batches)) == 40
    assert (budget.used, budget.least) == (0.25, 1 / 40)


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize("budget", [None, Budget(1.0)])
def test_without_a_cut_it_gives_everything(source, budget):
    assert sorted(one_pass(source(), budget)) == list(range(40))


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize("length", [0, 1, 3])
def test_a_pass_is_empty_only_if_the_data_is(kind, length):
    budget = Budget(0.01)
    assert len(one_pass(kind(range(length)), budget)) == min(length, 1)
    assert budget.used == budget.least == 1 / max(length, 1)


def test_a_loader_loads_only_what_is_used_and_stays_as_it_was():
    loaded = []
    loader = DataLoader(range(40), collate_fn=lambda batch: loaded.append(batch) or batch[0])
    assert one_pass(loader, Budget(0.1)) == [number for (number,) in loaded]
    assert len(list(loader)) == 40


def test_wrapped_once_it_follows_each_budget_and_stands_for_its_loader():
    loader = ahp.budgeted(ahp.budgeted(DataLoader(range(40), 2)))
    with applying(Budget(0.5)):
        assert len(loader) == len(list(loader)) == len(list(loader)) == 10
    assert (len(loader), len(loader.dataset)) == (20, 40)


def test_a_loop_that_counts_its_own_steps_has_saved_none():
    with applying(budget := Budget(0.5)):
        assert len(list(islice(ahp.budgeted(range(40)), 5))) == 5
    assert budget.used == budget.least == 1


def test_what_has_no_batches_is_refused():
    with pytest.raises(ahp.UsageError, match="got a int"):
        ahp.budgeted(5)


def test_a_budget_lasts_from_a_training_download_to_its_upload_also_through_storage():
    server, client = support.server(stragglers=True), ahp.Client()
    assert len(client.budgeted(range(8))) == 8
    server.begin_round([0])
    state = client.receive(server.send(0))
    client.budget.share = 0.25
    assert len(list(client.budgeted(range(8)))) == 2
    client = ahp.Client.from_bytes(client.to_bytes())
    assert client.budget.used == 0.25
    client.send(state, num_examples=8)
    assert len(list(client.budgeted(range(8)))) == 8
