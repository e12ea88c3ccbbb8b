"""Federated learning with a small fraction of the bytes, and a smaller model at the end.

Names load on first use, so that a client never imports what only a server needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

_HOMES = {
    "client.budget": ["budgeted"],
    "client.client": ["Client"],
    "config": ["Config"],
    "errors": [
        "ConfigError",
        "FedAHPError",
        "MessageError",
        "ModelError",
        "PluginError",
        "UsageError",
    ],
    "structure.export": ["export_model"],
    "client.gradients": ["GradientMeter"],
    "hooks": ["hookimpl"],
    "report": ["Event", "RoundReport", "Totals"],
    "server.run": ["Run"],
    "server.server": ["Server"],
    "structure.copies": ["copy_model"],
    "codec.fixed_point": ["FixedPoint"],
    "codec.layout": ["Layout"],
    "structure.resize": ["load_state_dict", "unpadding"],
    "values": [
        "Aggregation",
        "Broadcast",
        "ClientId",
        "Download",
        "Publication",
        "Receipt",
        "Update",
    ],
    "protocol.messages": ["sender"],
    "codec.tensors": ["Quantised", "round_step"],
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}

if TYPE_CHECKING:
    from fedahp_plugins.client.budget import budgeted as budgeted
    from fedahp_plugins.client.client import Client as Client
    from fedahp_plugins.client.gradients import GradientMeter as GradientMeter
    from fedahp_plugins.codec.fixed_point import FixedPoint as FixedPoint
    from fedahp_plugins.codec.layout import Layout as Layout
    from fedahp_plugins.codec.tensors import Quantised as Quantised
    from fedahp_plugins.codec.tensors import round_step as round_step
    from fedahp_plugins.config import Config as Config
    from fedahp_plugins.errors import ConfigError as ConfigError
    from fedahp_plugins.errors import FedAHPError as FedAHPError
    from fedahp_plugins.errors import MessageError as MessageError
    from fedahp_plugins.errors import ModelError as ModelError
    from fedahp_plugins.errors import PluginError as PluginError
    from fedahp_plugins.errors import UsageError as UsageError
    from fedahp_plugins.hooks import hookimpl as hookimpl
    from fedahp_plugins.protocol.messages import sender as sender
    from fedahp_plugins.report import Event as Event
    from fedahp_plugins.report import RoundReport as RoundReport
    from fedahp_plugins.report import Totals as Totals
    from fedahp_plugins.server.run import Run as Run
    from fedahp_plugins.server.server import Server as Server
    from fedahp_plugins.structure.copies import copy_model as copy_model
    from fedahp_plugins.structure.export import export_model as export_model
    from fedahp_plugins.structure.resize import load_state_dict as load_state_dict
    from fedahp_plugins.structure.resize import unpadding as unpadding
    from fedahp_plugins.values import Aggregation as Aggregation
    from fedahp_plugins.values import Broadcast as Broadcast
    from fedahp_plugins.values import ClientId as ClientId
    from fedahp_plugins.values import Download as Download
    from fedahp_plugins.values import Publication as Publication
    from fedahp_plugins.values import Receipt as Receipt
    from fedahp_plugins.values import Update as Update
else:
    __all__ = sorted(_HOME_OF)

    def __getattr__(name: str) -> Any:
        if name not in _HOME_OF:
            raise AttributeError(f"module 'fedahp_plugins' has no attribute '{name}'")
        return getattr(import_module(f"fedahp_plugins.{_HOME_OF[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
