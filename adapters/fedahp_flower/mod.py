"""The ClientApp's side: the handler sees plain arrays, and the network sees our messages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode

import fedahp_plugins as ahp
from fedahp_flower import envelope
from fedahp_flower.callers import calling_flower_modules, has_local_noise
from fedahp_flower.envelope import GREETING, MAX_PARAMETERS, SECURE_AGGREGATION


class FedAHPMod:
    """`fedahp_mod` with options.

    `plugins` are those of the method that are objects, and not installed names. `start` gives the
    weights that the node has already, which then need not travel: a module, a state dict or arrays.
    """

    def __init__(
        self, plugins: Iterable[object] = (), *, start: Callable[[Context], Any] | None = None
    ) -> None:
        if start is not None and (not callable(start) or hasattr(start, "state_dict")):
            raise ahp.UsageError(
                f"start is a {type(start).__name__}, and a node should load its weights only "
                "when they are needed. Pass a function of the context that returns them."
            )
        self._plugins, self._start = list(plugins), start

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if GREETING in message.content:
            context.state[GREETING] = message.content[GREETING]
            if "secure" in context.state[GREETING] and (problem := _misplaced()):
                return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, problem), reply_to=message)
            return Message(
                RecordDict({GREETING: self._greeting(context, call_next)}), reply_to=message
            )
        greeted = context.state.config_records.get(GREETING)
        if (
            SECURE_AGGREGATION in message.content
            and greeted is not None
            and "secure" not in greeted
        ):
            raise ahp.ConfigError(
                "The server's FedAHPStrategy does not know of its secure aggregation. Set "
                'fedahp-privacy = "secure", and begin the mods with [secaggplus_mod, fedahp_mod].'
            )
        for key, record in message.content.items():
            if envelope.from_record(record):
                from fedahp_flower import node  # it needs torch, which a greeting does not

                installed = str(context.run_config.get("fedahp-plugins", "")).replace(",", " ")
                plugins = [*installed.split(), *self._plugins]
                return node.answer(
                    message, key, context, call_next, plugins, self._weights(context)
                )
        return call_next(message, context)

    def _greeting(self, context: Context, call_next: ClientAppCallable) -> ConfigRecord:
        answer = ConfigRecord()
        if "secure" not in context.state[GREETING]:
            answer["id"] = context.node_config.get("partition-id", "")
        if has_local_noise(call_next):
            answer["noised"] = True
        limit: Any = context.node_config.get(MAX_PARAMETERS)
        if self._start or limit is not None:
            client = ahp.Client(start=self._weights(context), max_parameters=limit)
            # A checksum can give a small tensor away, so only those that the server has go back.
            from fedahp_plugins.protocol.greeting import Greeting  # it needs torch too

            asked: Any = context.state[GREETING].get("checksums", [])
            held = {*Greeting.unseal(client.greeting()).checksums} & {*asked}
            answer["holds"] = Greeting(sorted(held), client.max_parameters).seal()
        return answer

    def _weights(self, context: Context) -> Any:
        """The start under the server's names, which it tells us if the app's arrays are a list."""
        start = self._start(context) if self._start else {}
        if isinstance(start, ArrayRecord):
            start = {key: array.numpy() for key, array in start.items()}
        elif hasattr(start, "state_dict"):
            start = start.state_dict()
        names: Any = context.state.config_records.get(GREETING, ConfigRecord()).get("names", [])
        arrays = list(start.values() if isinstance(start, Mapping) else start)
        return dict(zip(names, arrays, strict=True)) if len(names) == len(arrays) else start


def _misplaced() -> str | None:
    """What is wrong with the mods around ours, for secure aggregation."""
    around = calling_flower_modules()
    if "secaggplus_mod" not in around:
        return "secaggplus_mod does not come before fedahp_mod, so it could not mask our vector"
    if around & {"centraldp_mods", "localdp_mod"}:
        return "a privacy mod comes before fedahp_mod, and would take our message for weights"
    return None


fedahp_mod = FedAHPMod()
"""The mod for a ClientApp: `ClientApp(mods=[fedahp_mod])`."""
