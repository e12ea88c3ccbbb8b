"""The entry point: FedML's own runner, unless the YAML has our section."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fedml import FedMLRunner
from torch import nn

import fedahp_plugins as ahp
from fedahp_fedml.coordinator import Coordinator
from fedahp_fedml.inputs import settle_lazy_layers
from fedahp_fedml.job import Dataset, Job
from fedahp_fedml.refusals import refuse_unserved
from fedahp_fedml.section import read_section


class FedAHPRunner(FedMLRunner):  # type: ignore[misc]
    """Takes the place and the arguments of `FedMLRunner`.

    `example_inputs` is a tuple or dict of arguments for `forward`; by default it comes from the
    data set's first batch. `plugins` are hook objects, given alike to server and clients.
    """

    def __init__(
        self,
        args: Any,
        device: Any,
        dataset: Any,
        model: Any,
        client_trainer: Any = None,
        server_aggregator: Any = None,
        algorithm_flow: Any = None,
        *,
        example_inputs: Any = None,
        plugins: Iterable[object] = (),
    ) -> None:
        self._coordinator: Coordinator | None = None
        section = read_section(args)
        if section is None:
            super().__init__(
                args, device, dataset, model, client_trainer, server_aggregator, algorithm_flow
            )
            return
        config, export = section.config, section.export
        refuse_unserved(args, config, dataset, model, algorithm_flow)
        data = Dataset(*dataset)
        limits = section.own.get("max_parameters")
        job = Job(args, device, data, model, config, export, example_inputs, tuple(plugins), limits)
        settle_lazy_layers(job)
        # As in FedML, a process imports only its own mode, which is slow enough.
        if args.training_type == "simulation":
            from fedahp_fedml.simulator import Simulator

            self.runner: Any = Simulator(job, client_trainer, server_aggregator)
            self._coordinator = self.runner.coordinator
        elif args.role == "server":
            from fedahp_fedml.server_manager import ServerManager

            self.runner = ServerManager(job, server_aggregator)
            self._coordinator = self.runner.coordinator
        else:
            from fedahp_fedml.client_manager import ClientManager

            self.runner = ClientManager(job, client_trainer)

    @property
    def server(self) -> ahp.Server | None:
        """None on a client, and when FedAHP is off."""
        return self._coordinator.server if self._coordinator else None

    def site_model(self, client_id: int) -> nn.Module:
        """After a simulation: the final shared weights with that client's local layers."""
        if not hasattr(self.runner, "site_model"):
            raise ahp.UsageError(
                "Only FedAHP's simulator holds every client's local layers. Across silos, use the "
                "model that you passed on that client."
            )
        model: nn.Module = self.runner.site_model(client_id)
        return model

    @property
    def reports(self) -> list[ahp.RoundReport]:
        """One for each round that this process has ended as the server."""
        return self._coordinator.reports if self._coordinator else []
