"""An optimizer that outlives a round of a `Federation`."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import fedahp_plugins as ahp
from fedahp_loop import Federation
from tests import support


def descend(client, model, optimizer):
    inputs, labels = support.blobs(client)
    for _ in range(3):
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return len(labels), None


def momentum(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def final_weights(train, prune=False):
    federation = support.federation(guard=False)
    for number in range(4):
        federation.round([0, 1, 2], train)
        if prune and number == 1:
            assert federation.prune(0.25)
    return federation.finish().state_dict()


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize("owner", [lambda client: client, lambda client: "all"])
def test_it_trains_as_a_new_one_that_is_given_its_momentum(owner, prune):
    kept, buffers = {}, {}

    def keeping(client, model):
        return descend(client, model, kept.setdefault(owner(client), momentum(model)))

    def rebuilding(client, model):
        optimizer = momentum(model)
        for weight, old in zip(model.parameters(), buffers.get(owner(client), ()), strict=False):
            if old.shape == weight.shape:
                optimizer.state[weight]["momentum_buffer"] = old
        result = descend(client, model, optimizer)
        buffers[owner(client)] = [optimizer.state[w]["momentum_buffer"] for w in model.parameters()]
        return result

    support.assert_same(final_weights(keeping, prune), final_weights(rebuilding, prune))


def test_it_stays_with_a_model_that_is_kept_too():
    kept = {}

    def train(client, model):
        own, optimizer = kept.setdefault(client, (model, torch.optim.SGD(model.parameters(), 0.1)))
        own.load_state_dict(model.state_dict())
        result = descend(client, own, optimizer)
        model.load_state_dict(own.state_dict())
        return result

    def plain(client, model):
        return descend(client, model, torch.optim.SGD(model.parameters(), 0.1))

    support.assert_same(final_weights(train), final_weights(plain))


def test_one_that_cannot_follow_raises():
    original = support.mlp()
    optimizer = momentum(original)
    with pytest.raises(ahp.UsageError, match="optimizer inside train"):
        support.federation(original).round([0], lambda c, model: descend(c, model, optimizer))


def test_training_a_kept_model_in_place_of_the_given_one_raises():
    kept = {}

    def train(client, model):
        return descend(client, *kept.setdefault(client, (model, momentum(model))))

    federation = support.federation()
    federation.round([0], train)
    with pytest.raises(ahp.UsageError, match="optimizer inside train"):
        federation.round([0], train)


def test_one_on_an_earlier_rounds_tensors_raises():
    kept = []

    def train(_, arrays):
        kept.append(torch.optim.SGD([arrays[0].requires_grad_()], 0.1))
        kept[0].zero_grad()
        arrays[0].square().sum().backward()
        kept[0].step()
        return 1, None

    federation = Federation([torch.ones(5)])
    federation.round([0], train)
    with pytest.raises(ahp.UsageError, match="optimizer inside train"):
        federation.round([0], train)
