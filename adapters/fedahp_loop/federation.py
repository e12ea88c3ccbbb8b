"""A server and its clients, with one call for each round."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

import fedahp_plugins as ahp
from fedahp_loop.clients import Clients
from fedahp_plugins import ClientId

logger = logging.getLogger("fedahp")
Train = Callable[[ClientId, nn.Module], tuple[Any, ...]]


class Federation:
    """Trains a copy of `model`. Every exchange goes through real messages."""

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Any,
        config: ahp.Config | None = None,
        plugins: Iterable[object] = (),
    ) -> None:
        plugins = list(plugins)
        named = config.plugins if isinstance(config, ahp.Config) else ()
        self._clients = Clients([*named, *plugins])
        self.server = ahp.Server(model, example_inputs, config, plugins, attachment=self._clients)
        self._template = ahp.copy_model(model)

    @property
    def local_states(self) -> dict[str, dict[str, Tensor]]:
        """Each client's own copy of the tensors that the option `local_keys` names."""
        return self._clients.local_states

    @property
    def model(self) -> nn.Module:
        return self.server.model

    def round(
        self,
        client_ids: Iterable[ClientId],
        train: Train,
        evaluate: Callable[[nn.Module], Any] | None = None,
    ) -> ahp.RoundReport:
        """One round. `train(client_id, model)` gives `(num_examples, loss)`, then any metrics.

        A client whose result is unusable is logged and left out. If `train` or `evaluate`
        raises, the round is abandoned, and the model stays as it was.
        """
        server = self.server
        server.begin_round(client_ids)
        try:
            results: Iterable[_Result] = (self._train(c, train) for c in server.run.cohort)
            if server.config.bounds == "current":
                results = self._revised(list(results))
            for result in results:
                self._upload(*result)
                del result  # else this model would stay while the next one trains
            return server.end_round(evaluate)
        except BaseException:
            server.abandon_round()
            raise

    def prune(self, ratio: float) -> bool:
        return self.server.prune(ratio)

    def finish(self) -> nn.Module:
        return self.server.finish()

    def _train(self, client_id: ClientId, train: Train) -> _Result:
        key = str(client_id)
        shared = self._clients[client_id].receive(self.server.send(client_id))
        model = ahp.copy_model(self._template).train()
        ahp.load_state_dict(model, shared | self.local_states.get(key, {}), strict=False)
        shared_names = set(shared)
        del shared  # a whole model, which training may need the room of
        start = time.perf_counter()
        with ahp.GradientMeter() as meter:
            result = train(client_id, model)
        if not isinstance(result, tuple | list) or len(result) not in (2, 3):
            raise ahp.UsageError(
                f"train returned {result!r}, so its update cannot be weighted. "
                "Return (num_examples, loss); the loss may be None."
            )
        facts = dict(zip(("num_examples", "loss", "metrics"), result, strict=False))
        facts |= {"grad_norm": meter.mean, "seconds": time.perf_counter() - start}
        state = model.state_dict()
        self.local_states[key] = {n: t for n, t in state.items() if n not in shared_names}
        return client_id, state, facts

    def _revised(self, results: list[_Result]) -> list[_Result]:
        previews = {}
        for client_id, state, facts in results:
            try:
                client = self._clients[client_id]
                previews[client_id] = client.preview(state, facts["loss"], facts["grad_norm"])
            except ahp.MessageError:
                continue  # its upload fails for the same reason, and is logged then
        for client_id, revision in self.server.revise(previews).items():
            self._clients[client_id].revise(revision)
        return results

    def _upload(self, client_id: ClientId, state: dict[str, Tensor], facts: dict[str, Any]) -> None:
        try:
            upload = self._clients[client_id].send(state, **facts)
            self.server.receive(client_id, upload, seconds=facts["seconds"])
        except ahp.MessageError as error:
            logger.warning("client %r is left out of this round: %s", client_id, error)


_Result = tuple[ClientId, dict[str, Tensor], dict[str, Any]]
