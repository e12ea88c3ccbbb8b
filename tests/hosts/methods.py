"""Options for running each method under a host and in the plain loop."""

from fedahp_plugins.methods import METHODS


def options_of(method):
    """Such that each method does what is special to it within a few rounds."""
    special = {"lth_every": 1, "rho_total": 0.3, "lottery_accuracy": 0.1}
    # Sub-models go by the clock, so here none may be needed.
    patient = {"deadline": 1e6} if METHODS[method].defaults.get("stragglers") else {}
    return {"method": method, "patience": 1, "r_stab": 1.0, **special, **patient}
