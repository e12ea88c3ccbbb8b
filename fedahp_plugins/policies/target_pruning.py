"""Prune to the size that the user ordered, early, so that clients mostly train the small model."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import nn

from fedahp_plugins import ConfigError, Run, hookimpl
from fedahp_plugins.policies.allocation import least_widths, widths_that_save
from fedahp_plugins.structure.flops import count_flops
from fedahp_plugins.values import State

#: So many cuts are spread over this share of the rounds. In a short run they take up to half.
_RAMP, _CUTS = 1 / 8, 4


class Size(NamedTuple):
    flops: float
    parameters: float

    def exceeds(self, other: Size) -> bool:
        return self.flops > other.flops or self.parameters > other.parameters

    def share_of(self, whole: Size) -> Size:
        return Size(self.flops / (whole.flops or 1), self.parameters / whole.parameters)

    def __str__(self) -> str:
        return f"{self.flops:.1%} of the FLOPs and {self.parameters:.1%} of the parameters"


class TargetPruning:
    name = "target-pruning"

    @hookimpl
    def on_start(self, run: Run, state: State) -> None:
        _refuse_the_unreachable(run)
        if run.config.num_rounds == 1:  # or nobody would train the small model
            cut_to_target(run)

    @hookimpl
    def on_round_end(self, run: Run, state: State) -> None:
        rounds = cutting_rounds(run.config.num_rounds)
        due = sum(number <= run.round for number in rounds)
        if due > state.get("cuts", 0):
            state["cuts"] = due
            if cut_to_target(run, due / len(rounds)):
                after = run.score() if run.scored_now else None
                if after is not None:
                    state["cost"] = state.get("cost", 0.0) + run.scores[-1][1] - after
                state["scores"] = len(run.scores)
        if run.round == run.config.num_rounds:
            _say_what_it_cost(run, state)

    @hookimpl(tryfirst=True)  # before the log is closed
    def on_finish(self, run: Run, state: State) -> None:
        _say_what_it_cost(run, state)


def cutting_rounds(num_rounds: int | None) -> list[int]:
    last = max(math.ceil(_RAMP * num_rounds), min(num_rounds // 2, _CUTS)) if num_rounds else _CUTS
    return sorted({math.ceil(last * cut / _CUTS) for cut in range(1, _CUTS + 1)})


def cut_to_target(run: Run, progress: float = 1.0) -> bool:
    """Go this part of the way, by ratio. False if nothing was cut."""
    whole, least, version = _whole_size(run), _least(run), run.version
    goal = Size(*(n * share**progress for n, share in zip(whole, _target(run), strict=True)))
    # The costs are a model, so we count again after each cut.
    while (size := _size(run)).exceeds(goal):
        if size.flops > goal.flops:
            wanted = widths_that_save(run, size.flops - goal.flops, "flops", least)
        else:
            wanted = widths_that_save(run, size.parameters - goal.parameters, "parameters", least)
        if all(wanted[name] == len(alive) for name, alive in run.kept.items()):
            break
        run.narrow(wanted)
        # A group that the probe has refused stays as it is.
        least |= {name: len(alive) for name, alive in run.kept.items() if len(alive) > wanted[name]}
    return run.version != version


def nearest_target(run: Run) -> Size:
    """The least shares that pruning can leave."""
    return _size_of(run, run.narrowed(_least(run))).share_of(_whole_size(run))


def _refuse_the_unreachable(run: Run) -> None:
    if not Size(1, 1).exceeds(_target(run)):
        return
    if not run.channels.groups:
        reasons = [
            f"{name or 'the model'}: {why}" for name, why in run.channels.left_whole.items()
        ][:3]
        raise ConfigError(
            "The target cannot be reached, since no layer can shrink "
            f"({'; '.join(reasons) or 'none is of a type that we know'}). "
            "The nearest is 1, the whole model."
        )
    if run.config.target_flops and not run.flops.total:
        raise ConfigError(
            f"target_flops cannot be reached, since this model's FLOPs cannot be counted "
            f"({', '.join(run.flops.uncounted)}). Set target_parameters instead."
        )
    for name, target, nearest in zip(Size._fields, _target(run), nearest_target(run), strict=True):
        if nearest > target:
            raise ConfigError(
                f"target_{name}={target} cannot be reached: the layers that can shrink go no "
                f"further{' within rho_total' * _limited(run)}. The nearest is "
                f"target_{name}={math.ceil(nearest * 1000) / 1000}. `fedahp check` shows which "
                "layers are left whole, and why."
            )


def _say_what_it_cost(run: Run, state: State) -> None:
    if state.get("said") == run.round or not Size(1, 1).exceeds(_target(run)):
        return
    state["said"], share = run.round, _size(run).share_of(_whole_size(run))
    message = f"the model has {share}"
    if share.exceeds(_target(run)):
        message += ", which is short of the target"
        if run.round < cutting_rounds(run.config.num_rounds)[-1]:
            message += ": the run ended before its last cut"
    if "cost" in state:
        message += f". On the spot, the cuts cost {state['cost']:.3g} of the score in all"
    if 0 < state.get("scores", 0) < len(run.scores):
        best = max(score for _, score in run.scores[: state["scores"]])
        message += f". It was at best {abs(best):.4g} before the last cut"
        message += f", and is {abs(run.scores[-1][1]):.4g} now"
    elif not run.scores:
        message += ". Without a held-out score, we cannot tell what that cost"
    run.say("target", message, **share._asdict(), cost=state.get("cost"))


def _target(run: Run) -> Size:
    return Size(run.config.target_flops or 1, run.config.target_parameters or 1)


def _limited(run: Run) -> bool:
    """A method's own rho_total bounds only the prunes that nobody ordered."""
    return "rho_total" in run.config.model_fields_set


def _least(run: Run) -> dict[str, int]:
    return least_widths(run, run.config.rho_total if _limited(run) else 1)


def _size(run: Run) -> Size:
    report = run.report()
    return Size(report.flops or 0, report.parameters)


def _whole_size(run: Run) -> Size:
    if not any(slot.kept for slot in run.layout.values()):
        return _size(run)
    return _size_of(run, run.channels.resized(run.model, run.layout, {}))


def _size_of(run: Run, model: nn.Module) -> Size:
    flops = count_flops(model, run.example_inputs).total
    return Size(flops or 0, sum(parameter.numel() for parameter in model.parameters()))
