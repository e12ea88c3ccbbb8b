"""Precision when the server has only the cohort's mean vector, perhaps with privacy noise in it.

Every choice here reads that mean, the weights and the cohort's size, and nothing else.
"""

from __future__ import annotations

import math

from torch import Tensor

from fedahp_plugins import Aggregation, Broadcast, ConfigError, Publication, Run, hookimpl
from fedahp_plugins.codec.arrays import is_positive
from fedahp_plugins.codec.grid import round_to_grid
from fedahp_plugins.codec.layout import Slot, real
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.subspace import Move, Subspace, fits
from fedahp_plugins.codec.tensors import Quantised, typical_size
from fedahp_plugins.codec.vector import SUMMED
from fedahp_plugins.policies.precision import agreement, pile, probe, rules, sparse
from fedahp_plugins.policies.precision.measure import Change, energy
from fedahp_plugins.policies.precision.tolerance import compression
from fedahp_plugins.policies.precision.uploads import Cohort
from fedahp_plugins.values import State

#: Repairs may take this share of a client's update, and at most one whole mean update.
_OF_A_CLIENT = 0.065
#: Our noise may also be this share of the privacy noise, which hides it.
_UNDER_PRIVACY_NOISE = 0.1
_MIN_SIZE, _MIN_WIDTH, _MIN_RATIO = 256, 64, 1.5
_MAX_GROWTH, _MEMORY, _USUAL_ROUNDS = 4, 0.5, 20
#: A round whose noise turns out at more than so many times its room takes a shorter step.
_MAX_EXCESS = 5
#: A matrix that is this long, and so many times its breadth, may have a line for each feature.
_MANY_FEATURES, _LOPSIDED = 1000, 8
_GRID_STEP, _TINY = 1 / 3, 1e-30


class Summed:
    name = SUMMED

    @hookimpl
    def on_start(self, run: Run) -> None:
        for plugin in [*run.plugins_with("on_client_update"), *run.plugins_with("on_select")]:
            raise ConfigError(
                f"The plugin '{getattr(plugin, 'name', type(plugin).__name__)}' shapes each "
                "client's upload, and under privacy all have one form, with no notes. Use the "
                "method fedahp or fedavg, without it."
            )
        config, central = run.config, run.config.privacy == "central"
        features = {
            "the prefix upload": config.rho_max and config.method == "fedahp",
            "the help for stragglers": config.stragglers,
            "the guard and pruning by scores (a target still prunes)": central,
            "updates of integer buffers": central and run.layout.with_role("exact"),
        }
        off = ", ".join(feature for feature, is_off in features.items() if is_off)
        message = f"privacy is '{config.privacy}', so each upload is one vector of a fixed length"
        run.say("privacy", f"{message}; these are off: {off}" if off else message)

    @hookimpl
    def on_broadcast(self, run: Run, broadcast: Broadcast, state: State) -> None:
        if broadcast.purpose != "train":
            return
        if state.get("planned") != run.round:
            state.update(planned=run.round, widths=_widths(run, state))
        broadcast.settings[SUMMED] = [run.config.privacy == "central", state["widths"]]

    @hookimpl
    def on_publish(self, run: Run, aggregation: Aggregation, state: State) -> Publication:
        rules.note_use(aggregation, state)
        grid, moves, small = {}, {}, {}
        for slot in run.layout.with_role("trained") if run.config.codec else ():
            name, tensor = slot.name, _Tensor(run, slot, state)
            old, new = peek(aggregation.previous, name), aggregation.weights[name]
            if run.unlabelled and is_positive(new):  # it may be a variance, and travels as it is
                continue
            if name not in aggregation.projections:
                tensor.note_whole(real(new - old))
            elif new is aggregation.mean[name] and (
                move := tensor.move(*aggregation.projections[name])
            ):
                moves[name] = move
            if name not in moves:
                grid[name] = _on_grid(run, name, old, new)
            if slot.size <= agreement.SMALL_TENSOR and tensor.signal:
                small[name] = real(new - old), tensor.signal
        agreement.note(state, small)
        return Publication(grid, moves)


def _widths(run: Run, state: State) -> dict[int, int]:
    """A rule other than the mean may amplify any error, so it gets every entry."""
    if not run.config.codec or rules.needs(run, state) != "nothing":
        return {}
    return {
        index: width
        for index, slot in enumerate(run.layout.values())
        if slot.role == "trained" and (width := _Tensor(run, slot, state).width())
    }


class _Tensor:
    def __init__(self, run: Run, slot: Slot, state: State) -> None:
        self._run, self._slot, self._size = run, slot, math.prod(slot.real_shape)
        self._spread = agreement.spread(state, len(run.cohort))
        self._state: State = state.setdefault("tensors", {}).setdefault(slot.name, {})

        #: The energy of this round's mean update, once it is measured.
        self.signal = 0.0

    def width(self) -> int | None:
        """The dimension of the next subspace, or None for all entries."""
        run, state = self._run, self._state
        if self._size < _MIN_SIZE:
            return None
        if "signal" in state:
            noise = self._allowance() / state["signal"]
            ratio = min((1 + noise) / (1 + probe.rounding(noise)), _MAX_GROWTH * state["ratio"])
        elif run.quantised.base[self._slot.name].any() and not self._may_be_sparse():
            # A guess. The longer the run, the more it has to save, and the less one round matters.
            ratio = min(self._borne(), self._budget() * (run.config.num_rounds or _USUAL_ROUNDS))
        else:
            return None
        ratio = min(ratio, self._size / _MIN_WIDTH)
        return probe.rounded_width(self._size, ratio) if ratio >= _MIN_RATIO else None

    def move(self, subspace: Subspace, coordinates: Tensor) -> Move | None:
        state, ratio = self._state, self._size / subspace.width
        signal = self._measure(coordinates, ratio)
        excess = (ratio - 1) * signal / (_MAX_EXCESS * (self._room() + state["hidden"]))
        coordinates = coordinates / math.sqrt(max(excess, 1))
        allowance, total = self._allowance(), ratio * energy(coordinates) or _TINY
        most = probe.rounding(allowance / state["signal"])
        rounding = min(allowance * most / (1 + most) / total, most)
        walk = self._run.quantised.walk.get(self._slot.name)
        move = Move.rounded(subspace, coordinates, max(float(f"{rounding:.1g}"), 1e-3), walk)
        if not fits(walk, move):
            return None
        if energy(coordinates):
            probe.note(state, move, coordinates, signal)
        return move

    def note_whole(self, update: Tensor) -> None:
        self._measure(update, 1)
        if (dim := sparse.sparse_dimension(update)) is not None:
            self._state["sparse"] = dim

    def _measure(self, values: Tensor, ratio: float) -> float:
        """The mean update's energy: less the privacy noise, plus what that could hide."""
        state, run = self._state, self._run
        variance: float = (run.receipts[0].notes[SUMMED] * run.config.eta) ** 2
        seen = max(energy(values) - variance * values.numel(), _TINY)
        self.signal = signal = seen + variance * math.sqrt(2 * values.numel())
        state["signal"] = _MEMORY * state.get("signal", signal) + (1 - _MEMORY) * signal
        state["hidden"] = compression(run) * _UNDER_PRIVACY_NOISE * variance * self._size
        state["ratio"] = ratio
        return signal

    def _allowance(self) -> float:
        """The energy of the noise that a round may add."""
        state = self._state
        if "sparse" in state or self._slot.name in self._run.tables:  # a rare row would drown
            return float(state["hidden"])
        return float(min(self._borne() * state["signal"], self._room()) + state["hidden"])

    def _may_be_sparse(self) -> bool:
        """Only a whole update shows that, so one round goes into looking."""
        lines = sorted(self._slot.shape)
        is_long = len(lines) == 2 and lines[1] >= max(_MANY_FEATURES, _LOPSIDED * lines[0])
        return is_long or self._slot.name in self._run.tables

    def _borne(self) -> float:
        """The noise that training can repair, as a multiple of the mean update."""
        return self._budget() / probe.undone(self._state, self._size)

    def _budget(self) -> float:
        return compression(self._run) * min(_OF_A_CLIENT * self._spread, 1)

    def _room(self) -> float:
        signal: float = self._state["signal"]
        change = Change(self._slot, Cohort(signal, signal), signal)
        return signal * pile.room(self._run, change, self._state)


def _on_grid(run: Run, name: str, old: Tensor, new: Tensor) -> Quantised:
    """On a step below the update's size, or its faint rows': beside the uploads, that is cheap."""
    update, model = real(new - old), run.quantised
    size = sparse.faint_size(update, 0) if update.dim() > 1 else typical_size(update)
    step = _GRID_STEP * size * compression(run) or (
        model.grid[name].step if name in model.grid else 0
    )
    return round_to_grid(real(new - model.under_grid(name)), model.grid.get(name), step)
