"""The ClientApp's side: the handler sees plain arrays, and the network sees our messages."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress
from threading import Event
from typing import Any

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

import fedahp_plugins as ahp
from fedahp_flower import envelope
from fedahp_flower.envelope import GREETING, OURS
from fedahp_flower.other_mods import refuse_privacy_mods

_LOSS_KEYS = ("train_loss", "train-loss", "loss")
_ACCURACY_KEYS = ("train_accuracy", "train-accuracy", "train_acc", "accuracy")
_LEGACY_STATUS = ("fitres.status", "evaluateres.status")
_LEGACY_METRICS = ("fitres.metrics", "evaluateres.metrics")
#: Whether this process has trained before. Ray ships a new copy of the mod with each message.
_warm = Event()


class FedAHPMod:
    """`fedahp_mod`, for a method whose plugins are objects and not installed names."""

    def __init__(self, plugins: Iterable[object] = ()) -> None:
        self._plugins = list(plugins)

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if GREETING in message.content:
            refuse_privacy_mods(call_next)
            name = context.node_config.get("partition-id", "")
            return Message(RecordDict({GREETING: ConfigRecord({"id": name})}), reply_to=message)
        for key, record in message.content.items():
            if data := envelope.from_record(record):
                refuse_privacy_mods(call_next)
                return self._answer(message, key, data, context, call_next)
        return call_next(message, context)

    def _answer(
        self, message: Message, key: str, data: bytes, context: Context, handler: ClientAppCallable
    ) -> Message:
        from fedahp_flower.arrays import Naming  # it needs torch, which a greeting does not

        arrival = time.perf_counter()
        download, notes = envelope.unseal(data)
        client = self._client(context)
        state = client.receive(download)
        names = list(state)
        naming = Naming([names[i] for i in notes.get("order", range(len(names)))], notes["list"])
        arrays = naming.record(client.layout.pad(state))
        message.content = RecordDict({**message.content, key: arrays})
        del state, arrays

        start = time.perf_counter()
        with ahp.unpadding(client.layout) as loader, ahp.GradientMeter() as meter:
            reply = handler(message, context)
        seconds = time.perf_counter() - start
        if _failed(reply):
            return reply

        content = reply.content = RecordDict(dict(reply.content))
        metrics = _metrics(content)
        weight = metrics.pop(notes["weight"], None)
        if notes["train"]:
            key = _arrays_key(content)
            trained = client.layout.crop(naming.state(content.array_records[key]))
            accuracy = _first_number(metrics, _ACCURACY_KEYS)
            upload = client.send(
                trained,
                num_examples=weight,
                loss=_first_number(metrics, _LOSS_KEYS),
                grad_norm=meter.mean,
                seconds=seconds,
                metrics=None if accuracy is None else {"accuracy": accuracy},
            )
            elapsed = round(time.perf_counter() - arrival, 3)
            cold = {} if _warm.is_set() else {"cold": True}
            _warm.set()
            sealed = envelope.seal(upload, compact=loader.used, seconds=elapsed, **cold)
            content[key] = envelope.as_record(sealed)
        else:
            score = envelope.seal(client.send_score(metrics, num_examples=weight))
            # Of a NumPyClient's reply, the strategy gets only the records that Flower knows.
            home = "evaluateres.metrics" if "evaluateres.metrics" in content else OURS
            content[home] = ConfigRecord({**content.config_records.get(home, {}), OURS: score})
        context.state[OURS] = ConfigRecord({"client": client.to_bytes()})
        return reply

    def _client(self, context: Context) -> ahp.Client:
        installed = str(context.run_config.get("fedahp-plugins", "")).replace(",", " ").split()
        plugins = [*installed, *self._plugins]
        saved = context.state.config_records.get(OURS, ConfigRecord()).get("client")
        if isinstance(saved, bytes):
            with suppress(ahp.MessageError):  # else damaged state would cost every later round
                return ahp.Client.from_bytes(saved, plugins)
        return ahp.Client(plugins=plugins)


def _failed(reply: Message) -> bool:
    if reply.has_error():
        return True
    records = reply.content.config_records.items()
    return any(record["code"] for key, record in records if key in _LEGACY_STATUS)


def _metrics(content: RecordDict) -> dict[str, Any]:
    """A NumPyClient's metrics are in a ConfigRecord, and its count and loss in MetricRecords."""
    records: list[Any] = [content[key] for key in _LEGACY_METRICS if key in content]
    records += content.metric_records.values()
    return {name: value for record in records for name, value in record.items()}


def _first_number(metrics: dict[str, Any], keys: Iterable[str]) -> float | None:
    return next((metrics[k] for k in keys if isinstance(metrics.get(k), int | float)), None)


def _arrays_key(content: RecordDict) -> str:
    keys = list(content.array_records)
    if len(keys) != 1:
        raise ahp.UsageError(
            f"The reply has {len(keys)} ArrayRecords, so we cannot tell which is the trained "
            "model. Reply with exactly one, as Flower's FedAvg requires."
        )
    return keys[0]


fedahp_mod = FedAHPMod()
