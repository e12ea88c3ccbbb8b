"""A node's turn: decode the download, call the app's handler, and code its reply."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from threading import Event
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode
from torch import Tensor
from torch.linalg import vector_norm

import fedahp_plugins as ahp
from fedahp_flower import envelope, vectors
from fedahp_flower.arrays import Naming, fitted
from fedahp_flower.callers import has_local_noise
from fedahp_flower.envelope import OURS, SECURE_AGGREGATION
from fedahp_flower.witness import Witness
from fedahp_plugins.hosting.turn import Turn, revive

_LOSS_KEYS = ("train_loss", "train-loss", "loss")
_ACCURACY_KEYS = ("train_accuracy", "train-accuracy", "train_acc", "accuracy")
_LEGACY_STATUS = ("fitres.status", "evaluateres.status")
_LEGACY_METRICS = ("fitres.metrics", "evaluateres.metrics")
#: A node of no weight still answers, so that the server knows what it holds.
_NO_WEIGHT = 1e-20
#: In the state of a node whose mods need the arrays in the shapes that its handler trains.
_COMPACT = "fedahp-compact"
#: Whether this process has trained before.
_warm = Event()


def answer(
    message: Message,
    key: str,
    context: Context,
    handler: ClientAppCallable,
    plugins: Iterable[object],
    start: Any,
) -> Message:
    """The reply to a message whose record under `key` is our download."""
    saved = context.state.config_records.get(OURS, ConfigRecord()).get("client")
    client = revive(saved, None, plugins, start=start)
    turn = Turn(client)
    try:
        download, notes = envelope.unseal(envelope.from_record(message.content[key]))
        state = client.receive(download)
    except ahp.MessageError as error:  # as after a restart; the server then sends all of it
        reason = f"{envelope.UNREADABLE.format(message.metadata.dst_node_id)} {error}"
        return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=message)
    if notes.get("train") and (SECURE_AGGREGATION in message.content) != bool(notes.get("secure")):
        raise ahp.ConfigError(
            "This round's workflow and the server's FedAHPStrategy disagree on secure aggregation, "
            "so nothing was sent. Use it in every round, or in none."
        )
    naming = Naming.from_notes(notes, client.layout)
    # A node with a limit has no room for the zeros.
    has_room = envelope.MAX_PARAMETERS not in context.node_config
    received = naming.record(client.layout.pad(state) if has_room else state)
    del state

    def call(compact: bool) -> Message:
        arrays = naming.record(client.layout.crop(naming.state(received))) if compact else received
        message.content = RecordDict({**records, key: arrays.copy()})
        return handler(message, context)

    records, compact = dict(message.content), bool(notes.get("train") and _COMPACT in context.state)
    with ahp.unpadding(client.layout) as loader, turn.training(), Witness(client) as witness:
        try:
            reply = call(compact)
        except ValueError:
            # A mod such as LocalDpMod subtracts the padded arrays from our loader's compact ones.
            is_cut = any(slot.shape != slot.full_shape for slot in client.layout.values())
            if compact or not (loader.used and is_cut and notes.get("train")):
                raise
            reply = call(compact=True)
            context.state[_COMPACT] = ConfigRecord()
    if _failed(reply):
        return reply

    content = reply.content = RecordDict(dict(reply.content))
    metrics = _metrics(content)
    is_noised = notes.get("noised") or has_local_noise(handler)
    told = {} if is_noised or notes.get("unscored") else metrics  # they would go around the noise
    if not notes.get("train"):
        _add_score(content, client, told, notes["weight"])
    elif client.wants_vector:
        # Whether the reply looks like a step depends on the data, and so must not count here.
        found = _model_key(content, key, received, naming, client.layout, {**notes, "each": False})
        if not found:
            raise ahp.ModelError(
                "The reply has no arrays of the model's keys and shapes, so it has no place in a "
                'sum. Return the trained model, or set fedahp-method = "off".'
            )
        state = client.layout.crop(naming.state(content.array_records[found]))
        partial = not state.keys().isdisjoint(naming.names)
        if is_noised:  # all that has happened to a frozen tensor is noise
            for slot in client.layout.with_role("frozen"):
                state = {n: t for n, t in state.items() if n not in (slot.name, *slot.aliases)}
        bound = notes.get("bound", math.inf)
        vector = client.send_vector(state, clipping_norm=bound, partial=partial)
        if notes.get("secure"):
            vectors.warn_of_the_range(vector, _weight(metrics, notes), context)
        content[found] = vectors.as_record(vector, notes)
    elif found := _model_key(content, key, received, naming, client.layout, notes):
        state = naming.state(content.array_records[found])
        if is_noised or not witness.saw(state):
            turn.grad_norm = None
        accuracy = _first_number(told, _ACCURACY_KEYS)
        weight = _weight(metrics, notes)
        idle = weight == 0 and not notes.get("each")
        upload = turn.send(
            {} if idle else client.layout.crop(state),
            num_examples=weight or _NO_WEIGHT,
            loss=_first_number(told, _LOSS_KEYS),
            metrics=None if accuracy is None else {"accuracy": accuracy},
            partial=idle or not state.keys().isdisjoint(naming.names),
        )
        timing = {"seconds": round(turn.elapsed, 3), "cold": not _warm.is_set()}
        content[found] = envelope.as_record(envelope.seal(upload, compact=loader.used, **timing))
        _warm.set()
    _withhold(content, notes.get("local", ()))
    context.state[OURS] = ConfigRecord({"client": client.to_bytes()})
    return reply


def _model_key(
    content: RecordDict,
    sent_as: str,
    received: ArrayRecord,
    naming: Naming,
    layout: ahp.Layout,
    notes: Mapping[str, Any],
) -> str | None:
    """Which record of a reply is the trained model. With none, the reply travels as it is."""
    records = content.array_records
    keys = sorted(records, key=lambda key: key != sent_as)
    for key in keys:
        state = fitted(records[key], naming, layout)
        if state and not (
            notes.get("each") and _is_step(state, layout.crop(naming.state(received)))
        ):
            return key
    for key in keys:
        # The client drops local tensors, and names a prefix that is on one side only.
        if notes.get("local") or not (naming.by_position or {*records[key]} & {*naming.names}):
            return key
    return None


def _is_step(state: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> bool:
    """Whether a rule's own protocol put an update or a gradient in the place of the weights.

    Coded as a change to the weights, that would drown in noise.
    """
    names = [name for name in state if before[name].is_floating_point()]
    size = math.hypot(*(vector_norm(state[name].float()) for name in names))
    return 2 * size < math.hypot(*(vector_norm(state[n].float() - before[n]) for n in names))


def _weight(metrics: Mapping[str, Any], notes: Mapping[str, Any]) -> float:
    weight = _first_number(metrics, [notes["weight"]])
    if weight is not None and weight >= 0:
        return weight
    if notes.get("each"):  # what counts, and how much, is the strategy's business
        return 1
    raise ahp.UsageError(
        f"The strategy weighs replies by '{notes['weight']}', and this one has "
        f"{metrics.get(notes['weight'])!r} for it. Put a number of 0 or more in its metrics, "
        f"whose keys are {list(metrics)}."
    )


def _add_score(content: RecordDict, client: ahp.Client, metrics: dict[str, Any], key: str) -> None:
    weight = (_first_number(metrics, [key]) or 0) if key in metrics else 1
    scores = {name: value for name, value in metrics.items() if name != key and weight > 0}
    score = client.send_score(scores, num_examples=max(weight, _NO_WEIGHT))
    # Of a NumPyClient's reply, the strategy gets only the records that Flower knows.
    home = "evaluateres.metrics" if "evaluateres.metrics" in content else OURS
    content[home] = ConfigRecord(
        {**content.config_records.get(home, {}), OURS: envelope.seal(score)}
    )


def _withhold(content: RecordDict, local_keys: Iterable[str]) -> None:
    """Local tensors stay here, even if the app puts them in another record, or in a score's."""
    for key, record in list(content.array_records.items()):
        local = {name for name in record for pattern in local_keys if fnmatchcase(name, pattern)}
        if local and not envelope.from_record(record):
            content[key] = ArrayRecord({n: a for n, a in record.items() if n not in local})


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


def _first_number(metrics: Mapping[str, Any], keys: Iterable[str]) -> float | None:
    values = (metrics.get(key) for key in keys)
    return next((v for v in values if isinstance(v, int | float) and math.isfinite(v)), None)
