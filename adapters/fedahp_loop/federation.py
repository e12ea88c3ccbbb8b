"""A server and its clients, with one call for each round."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

import fedahp_plugins as ahp
from fedahp_loop.sites import ArraySites, ModuleSites, Train, Trained
from fedahp_plugins import ClientId
from fedahp_plugins.hosting.clients import Clients
from fedahp_plugins.hosting.settings import require_no_privacy
from fedahp_plugins.hosting.turn import Turn
from fedahp_plugins.structure.late import settled


@dataclass(frozen=True)
class _Result:
    client_id: ClientId
    turn: Turn
    trained: Trained


class Federation:
    """Trains a copy of `model`. Every exchange goes through real messages.

    `model` is a module, or a mapping or list of numpy arrays or tensors. Only a module with
    `example_inputs` is pruned. `max_parameters` has the limit of each client that cannot hold the
    whole model.
    """

    def __init__(
        self,
        model: Any,
        example_inputs: Any = None,
        config: ahp.Config | None = None,
        plugins: Iterable[object] = (),
        *,
        max_parameters: Mapping[ClientId, int] | None = None,
    ) -> None:
        plugins = list(plugins)
        options = config if isinstance(config, ahp.Config) else ahp.Config()  # the server checks it
        require_no_privacy(options, "Federation")
        self._sites = (
            ModuleSites(settled(ahp.copy_model(model), example_inputs, options.seed))
            if isinstance(model, nn.Module)
            else ArraySites(model)
        )
        self._clients = Clients(self._sites.start, [*options.plugins, *plugins], max_parameters)
        self.server = ahp.Server(model, example_inputs, config, plugins, attachment=self._clients)

    @property
    def local_states(self) -> dict[str, dict[str, Any]]:
        """The entries that each client does not share, to read."""
        local = self._clients.local
        return {key: local.of(key, self.server.run.layout) for key in local.changed}

    @property
    def model(self) -> Any:
        """As `Server.model`."""
        return self.server.model

    def site_model(self, client_id: ClientId) -> Any:
        """A copy of the current model, final after `finish`, with a site's local layers."""
        self._clients.local.require_known(client_id)
        local = self._clients.local.of(client_id, self.server.run.layout)
        return self._sites.with_local(self.server.model, local)

    def round(
        self,
        client_ids: Iterable[ClientId],
        train: Train,
        evaluate: Callable[[Any], Any] | None = None,
    ) -> ahp.RoundReport:
        """One round. `train(client_id, model)` gives `(num_examples, loss)`, then any metrics.

        It changes arrays in place, replaces them in their container, or returns new ones first.
        A client whose result is unusable is logged and left out. If `train` or `evaluate`
        raises, the round is abandoned, and the model stays as it was.
        """
        server, local_states = self.server, dict(self._clients.local.changed)
        server.begin_round(client_ids)
        try:
            results: Iterable[_Result] = (self._train(c, train) for c in server.run.cohort)
            if server.config.bounds == "current":
                results = self._revised(list(results))
            for result in results:
                self._upload(result)
                del result  # else this model would stay while the next one trains
            return server.end_round(partial(self._evaluate, evaluate) if evaluate else None)
        except BaseException:
            server.abandon_round()
            self._clients.local.changed = local_states
            raise

    def prune(self, ratio: float) -> bool:
        """As `Server.prune`."""
        return self.server.prune(ratio)

    def finish(self) -> Any:
        """The final model, of the kind that was given."""
        return self.server.finish()

    def _evaluate(self, evaluate: Callable[[Any], Any], shared: Any) -> Any:
        local = self._clients.local.mean(self.server.run.cohort, self.server.run.layout)
        return evaluate(self._sites.with_local(shared, local) if local else shared)

    def _train(self, client_id: ClientId, train: Train) -> _Result:
        turn, shared = self._clients.begin_turn(self.server, client_id)
        layout = turn.client.layout
        model = self._sites.build(shared, self._clients.local.of(client_id, layout))
        del shared  # a whole model, which training may need the room of
        with turn.training():
            trained = self._sites.train(train, client_id, model, layout)
        return _Result(client_id, turn, trained)

    def _revised(self, results: list[_Result]) -> list[_Result]:
        previews, clients = {}, {result.client_id: result.turn.client for result in results}
        for result in results:
            try:
                loss = result.trained.facts["loss"]
                previews[result.client_id] = result.turn.preview(result.trained.state, loss)
            except ahp.MessageError:
                continue  # its upload fails for the same reason, and is logged then
        for client_id, revision in self.server.revise(previews).items():
            clients[client_id].revise(revision)
        return results

    def _upload(self, result: _Result) -> None:
        reply = result.turn.reply(result.trained.state, **result.trained.facts)
        local, seconds = result.trained.local, result.turn.seconds
        self._clients.end_turn(self.server, result.client_id, reply, local, seconds)
