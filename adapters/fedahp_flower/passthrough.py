"""With `fedahp-method = "off"`: the app's strategy as it is, with our wrapper's attributes."""

from __future__ import annotations

from typing import Any

from flwr.app import ArrayRecord
from flwr.common import Parameters
from flwr.compat.common.recorddict_compat import parameters_to_arrayrecord
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp.strategy import Result, Strategy
from torch import nn

import fedahp_plugins as ahp
from fedahp_flower import initial
from fedahp_flower.session import Session


class Wrapper:
    def __init__(self, strategy: Any, model: nn.Module) -> None:
        self.strategy = strategy
        self._model = model
        self._session: Session | None = None
        self._arrays: ArrayRecord | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "strategy":  # a copy in the making has none yet
            raise AttributeError(name)
        return getattr(self.strategy, name)

    @property
    def server(self) -> ahp.Server | None:
        """Ours, once the run has started and unless we are off."""
        return self._session.server if self._session else None

    @property
    def model(self) -> nn.Module:
        """The current model, compact; after the run, the final one."""
        if self.server:
            return self.server.model
        if not self._arrays:
            return self._model
        naming = initial.naming_of(self._arrays, self._model, ())
        return initial.loaded(self._model, self._arrays, naming)


class MessagePassthrough(Wrapper, Strategy):
    def start(self, *args: Any, **kwargs: Any) -> Result:
        result: Result = self.strategy.start(*args, **kwargs)
        self._arrays = result.arrays
        return result

    def configure_train(self, *args: Any, **kwargs: Any) -> Any:
        return self.strategy.configure_train(*args, **kwargs)

    def aggregate_train(self, *args: Any, **kwargs: Any) -> Any:
        return self.strategy.aggregate_train(*args, **kwargs)

    def configure_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self.strategy.configure_evaluate(*args, **kwargs)

    def aggregate_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self.strategy.aggregate_evaluate(*args, **kwargs)

    def summary(self) -> None:
        self.strategy.summary()


class LegacyPassthrough(Wrapper, LegacyStrategy):
    def initialize_parameters(self, client_manager: Any) -> Any:
        return self.strategy.initialize_parameters(client_manager)

    def configure_fit(self, server_round: int, parameters: Parameters, client_manager: Any) -> Any:
        return self.strategy.configure_fit(server_round, parameters, client_manager)

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        return self.strategy.aggregate_fit(server_round, results, failures)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: Any
    ) -> Any:
        return self.strategy.configure_evaluate(server_round, parameters, client_manager)

    def aggregate_evaluate(self, server_round: int, results: Any, failures: Any) -> Any:
        return self.strategy.aggregate_evaluate(server_round, results, failures)

    def evaluate(self, server_round: int, parameters: Parameters) -> Any:
        self._arrays = parameters_to_arrayrecord(parameters, keep_input=True)
        return self.strategy.evaluate(server_round, parameters)
