"""FedAHP for Flower: wrap the ServerApp's strategy, and add the mod to the ClientApp."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedahp_flower.mod import FedAHPMod, fedahp_mod

__all__ = ["FedAHPMod", "FedAHPStrategy", "fedahp_mod"]

if TYPE_CHECKING:
    from fedahp_flower.strategy import FedAHPStrategy
else:

    def __getattr__(name: str) -> Any:
        # A SuperNode starts a process for each message, so the server's side loads on first use.
        if name != "FedAHPStrategy":
            raise AttributeError(f"module 'fedahp_flower' has no attribute '{name}'")
        return import_module("fedahp_flower.strategy").FedAHPStrategy
