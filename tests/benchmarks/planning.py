"""What each of the planner's constants is worth, on four fleets and two models. Nothing is trained.

    python -m tests.benchmarks.planning

Each cell is the change in the work that gets done, and in the length of the rounds.
"""

from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import fedahp_plugins as ahp
from fedahp_plugins.lab.fleet import Fleet
from fedahp_plugins.policies import costs
from fedahp_plugins.policies.adaprunefl import deadline, plan, plugin, timing
from tests.benchmarks.fleet import quarter_resnet18, small_mlp

TIERS = str(Path(__file__).with_name("tiers.csv"))
#: The devices, the clients, the cohort, the host's delay, and the megabytes of an exchange.
FLEETS = {
    "mixed": ("mixed", 50, 10, 0, 45),
    "tiers": (TIERS, 50, 10, 0, 1),
    "silos": ("mixed", 5, 5, 6, 10),
    "crowd": ("mixed", 500, 10, 2, 1),
}
CHANGES = {
    "newcomers as the median": [(deadline, "_UNSEEN_QUANTILE", 0.5)],
    "newcomers as the slowest": [(deadline, "_UNSEEN_QUANTILE", 1)],
    "the quickest's deadline": [(deadline, "_WHOLE_QUANTILE", 0)],
    "any saving is worth it": [(deadline, "_WORTH_SHARE", 0)],
    "widths of any number": [(plan, "_WIDTH_STEPS", 10**6)],
    "no outliers": [(plan, "_MAX_STRETCH", np.inf)],
    "six replies": [(plugin, "MEMORY", 6)],
    "no fixed time at first": [(timing, "_FIXED_SHARE", 0)],
    "the fixed time is not fitted": [(timing, "_PRIOR_WEIGHT", 1e9)],
    "FLOPs alone": [(plugin, "FLOPS_PER_WEIGHT", 0), (costs, "FLOPS_PER_WEIGHT", 0)],
}


def pace(run, fleet_name, seed, budgeted, rounds=15):
    """A step's true time has a fixed part, FLOPs and weights, in shares that differ by seed."""
    source, clients, cohort, delay, megabytes = FLEETS[fleet_name]
    fleet, rng = Fleet(source, clients, seed), np.random.default_rng(seed)
    sizes, parts = rng.lognormal(0, 0.4, clients), rng.dirichlet([1, 5, 2])
    model, policy, state = costs.costs_of(run), plugin.Stragglers(), {}
    policy.on_start(run, state)
    done = seconds = 0
    for number in range(1, rounds + 1):
        run.progress.round, run.receipts, work = number, [], 0
        run.cohort = rng.permutation(clients)[:cohort].tolist()
        for client in run.cohort:
            policy.on_broadcast(run, sent := ahp.Broadcast(client, "train", None), state)
            steps = sent.settings[policy.name][0] if budgeted else 1.0
            left = model.shares.left(plugin._ratios(run, sent.kept))
            flops, size = (each @ left / each.sum() for each in (model.flops, model.trained))
            train = 7 * fleet.slowdown(client) * sizes[client] * steps * (parts @ [1, flops, size])
            train, moved = train * rng.lognormal(0, 0.1), int(megabytes * 1e6 * size)
            total = train + delay + fleet.link_seconds(client, number, moved, moved)
            notes = {policy.name: [steps, 0.03]} if budgeted else {}
            facts = client, sizes[client], None, None, {}, notes
            run.receipts.append(ahp.Receipt(*facts, train, total, moved, moved, sent.kept))
            work += sizes[client] * steps * (flops + size) / 2
        policy.on_round_end(run, state)
        if number > 1:
            done += work / sizes[run.cohort].sum()
            seconds += max(receipt.total_seconds for receipt in run.receipts)
    return done, seconds


def main():
    config = ahp.Config(stragglers=True)
    models = (quarter_resnet18(), torch.ones(2, 3, 32, 32)), (small_mlp(), torch.ones(2, 1, 28, 28))
    runs = [ahp.Server(model, (example,), config).run for model, example in models]

    def paces(changes):
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(patch.object(*change))
            cases = [(run, uses) for run in runs for uses in (False, True)]
            return np.log(
                [[pace(r, f, seed, uses) for seed, (r, uses) in enumerate(cases)] for f in FLEETS]
            ).mean(1)

    base = paces([])
    print("| change |", " | ".join(FLEETS), "|")
    for name, changes in CHANGES.items():
        cells = [
            f"{work:+.0%} work, {time:+.0%} time" for work, time in np.expm1(paces(changes) - base)
        ]
        print("|", name, "|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
