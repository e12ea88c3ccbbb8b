"""Every method gives under Flower what it gives in the plain loop."""

import pytest
import torch

import fedahp_plugins as ahp
from fedahp_flower import fedahp_mod
from fedahp_loop import Federation
from fedahp_plugins.methods import METHODS
from tests.flower.local import INPUTS, MessageApp, batch_norm_mlp, fit, score
from tests.hosts.methods import options_of

ROUNDS = 5


def plain_loop(train, options):
    federation = Federation(batch_norm_mlp(), INPUTS, ahp.Config(num_rounds=ROUNDS, **options))
    for _ in range(ROUNDS):
        federation.round(range(3), train, score)
    return federation.finish().state_dict()


def under_flower(app, grid, options):
    outcome = app.run(grid, {f"fedahp-{name}": value for name, value in options.items()}, ROUNDS)
    assert list(outcome.evaluate_metrics) == list(range(1, ROUNDS + 1))
    return outcome.strategy.model.state_dict()


@pytest.mark.parametrize("method", METHODS)
def test_it_ends_with_the_plain_loops_weights(api, method, flower_log):
    app, options = api(batch_norm_mlp, ahp.load_state_dict), options_of(method)
    expected = plain_loop(lambda client, model: fit(model, client), options)
    torch.testing.assert_close(under_flower(app, app.grid(), options), expected, rtol=0, atol=0)
    assert "left out" not in flower_log()


def test_lotteryfl_goes_by_the_accuracy_in_a_reply():
    def perfect(message, context, call_next):
        reply = call_next(message, context)
        reply.content["metrics"]["train_accuracy"] = 1.0
        return reply

    app, options = MessageApp(batch_norm_mlp), {"method": "lotteryfl", "lottery_accuracy": 0.99}
    ours = under_flower(app, app.grid(mods=[fedahp_mod, perfect]), options)
    expected = plain_loop(lambda client, model: (*fit(model, client), {"accuracy": 1.0}), options)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
