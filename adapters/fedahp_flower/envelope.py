"""How our messages ride in Flower's: a line of JSON notes, then the core's bytes."""

from __future__ import annotations

import json
from typing import Any

from flwr.app import Array, ArrayRecord

import fedahp_plugins as ahp

#: Names our records, and is the `stype` of our arrays, which Flower then refuses to average.
OURS = "fedahp"
#: In a ConfigRecord under this name, the server asks a new node who it is, and the node answers.
GREETING = "fedahp-greeting"
#: The record that each message of Flower's secure aggregation has.
SECURE_AGGREGATION = "secaggplus_configs"
#: In a node's own config: the most parameters that it can hold.
MAX_PARAMETERS = "fedahp-max-parameters"
#: The older API tells a strategy only the text of a node's error, so the node's id is in it.
UNREADABLE = "Node {} could not read its download."


def seal(payload: bytes, **notes: Any) -> bytes:
    """Notes that are empty or false are left out."""
    notes = {name: note for name, note in notes.items() if note}
    return json.dumps(notes, separators=(",", ":")).encode() + b"\n" + payload


def unseal(data: object) -> tuple[bytes, dict[str, Any]]:
    if not isinstance(data, bytes):
        raise ahp.MessageError("The message has none of our bytes, and was dropped.")
    line, _, payload = data.partition(b"\n")
    try:
        return payload, {**json.loads(line)}
    except (ValueError, TypeError, RecursionError) as error:
        raise ahp.MessageError("The message is damaged, and was dropped.") from error


def as_record(data: bytes) -> ArrayRecord:
    """One array for all of it: Flower spends several requests on each array."""
    return ArrayRecord({"0": Array("", (), OURS, data)})


def from_record(record: object) -> bytes | None:
    arrays = record.values() if isinstance(record, ArrayRecord) else ()
    return next((array.data for array in arrays if array.stype == OURS), None)


def gist(reason: object) -> str:
    """Ray puts whole tracebacks in the reason of an error."""
    lines = [line.strip() for line in str(reason or "").splitlines() if line.strip()]
    return lines[-1] if lines else "no reason given"
