"""Flower's privacy mechanisms around the small apps of `local`."""

from dataclasses import dataclass
from functools import partial

from flwr.app import Context, RecordDict
from flwr.client import mod as legacy_mods
from flwr.clientapp import mod as message_mods
from flwr.server import LegacyContext, ServerConfig
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from tests.flower.local import LegacyApp, MessageApp, editing, set_weight


def mods_of(api):
    return message_mods if api is MessageApp else legacy_mods


class SecureApp(LegacyApp):
    def __init__(self, *args, workflow=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.workflow = workflow or SecAggPlusWorkflow(3, 2)

    def serve(self, grid, strategy, rounds):
        context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(rounds), strategy)
        DefaultWorkflow(self.workflow)(grid, context)
        return context.history


@dataclass
class Central:
    """One of Flower's wrappers, and the mods that go with it."""

    side: str = "Server"
    clipping: str = "Fixed"
    noise_multiplier: float = 0.0
    norm: float = 0.5
    nodes: int = 3

    def kind(self, api, inner=None):
        """For `App.run`."""
        wrapper = getattr(
            api.strategies, f"DifferentialPrivacy{self.side}Side{self.clipping}Clipping"
        )
        wrapper = partial(wrapper, noise_multiplier=self.noise_multiplier)
        if self.clipping == "Fixed":
            wrapper = partial(wrapper, clipping_norm=self.norm)
        else:
            wrapper = partial(wrapper, initial_clipping_norm=self.norm, clipped_count_stddev=None)
        inner = inner or api.strategies.FedAvg
        return lambda **settings: wrapper(inner(**settings), num_sampled_clients=self.nodes)

    def mods(self, api):
        """Flower's noise is sized for equal weights."""
        clipping = getattr(mods_of(api), f"{self.clipping.lower()}clipping_mod")
        equal = editing(lambda content, *_: set_weight(content, 100))
        return [clipping] * (self.side == "Client") + [equal]
