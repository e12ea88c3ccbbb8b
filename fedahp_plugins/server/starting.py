"""The model that clients start from, by the option `start`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from fedahp_plugins.codec.layout import Tensors
from fedahp_plugins.codec.model import QuantisedModel, Recipe
from fedahp_plugins.codec.start import can_round, checksum, draw, recipe_for, round_start
from fedahp_plugins.errors import ModelError
from fedahp_plugins.server.views import View

if TYPE_CHECKING:
    from fedahp_plugins.config import Config

#: Steps for a start that is sent, as shares of each row's RMS. Any finer is left to bfloat16.
_COARSEST, _FINEST = 2**-5, 2**-7
#: How far rounding may move the model's outputs, as a share of their RMS.
_HARMLESS = 0.02


def first_model(view: View, config: Config) -> tuple[QuantisedModel, Tensors]:
    """The clients' model, and the user's own values of the tensors that it has rounded."""
    layout, state = view.whole, view.state()
    if not layout.with_role("trained") and not view.form:
        raise ModelError(
            "The model has no shared weight that requires gradients, so there is nothing to "
            "learn. Unfreeze some, or name fewer in local_keys."
        )
    if not layout:
        raise ModelError("There is no numeric array to share, so nothing to learn. Pass some.")
    base = {name: state[name].to("cpu", s.start_dtype, copy=True) for name, s in layout.items()}
    trained = [slot.name for slot in layout.with_role("trained")]
    for name in trained:
        if not base[name].isfinite().all():
            raise ModelError(f"'{name}' starts with NaN or infinity. Initialise it.")
    recipes: dict[str, Recipe] = {}
    if config.start == "seed":
        drawn = {name: recipe for name in trained if (recipe := recipe_for(base[name]))}
        for slot in layout.with_role("frozen"):  # a frozen copy of a trained tensor stays one
            if (recipe := recipe_for(base[slot.name])) and recipe in drawn.values():
                drawn[slot.name] = recipe
        base |= {name: draw(recipe, layout[name].shape) for name, recipe in drawn.items()}
        recipes |= drawn
    own = {}
    if config.codec and config.start != "held":
        own = {n: base[n] for n in trained if n not in recipes and can_round(base[n])}
        rounded = _rounded(view, base, own, _HARMLESS * config.compression) if own else {}
        base, own = base | rounded, own if rounded else {}
    for name in layout.keys() - recipes.keys():
        if config.start == "held" or name not in trained:
            recipes[name] = checksum(name, state[name])
    return QuantisedModel(layout, base, recipes=recipes), own


def _rounded(view: View, base: Tensors, weights: Tensors, tolerance: float) -> Tensors:
    """As coarse as the outputs show to be harmless; where they show nothing, in bfloat16."""
    view.show(view.whole, base.__getitem__)
    outputs, step = view.outputs(), _COARSEST
    if outputs is None or not 0 < float(outputs.norm()) < math.inf:
        return {name: round_start(weight, 0) for name, weight in weights.items()}
    while True:
        rounded = {name: round_start(weight, step) for name, weight in weights.items()}
        view.show(view.whole, (base | rounded).__getitem__)
        after, excess = view.outputs(), math.inf
        if after is not None and after.shape == outputs.shape:
            excess = float((after - outputs).norm() / outputs.norm()) / tolerance
        if excess <= 1:
            return rounded
        if not step:
            return {}
        step = step / 2 ** math.ceil(math.log2(excess)) if step / excess >= _FINEST else 0
