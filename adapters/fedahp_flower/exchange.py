"""The server's side of Flower's messages: our downloads go in, and uploads and scores come out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from logging import WARNING
from typing import Any

from flwr.app import ArrayRecord, Error, Message, RecordDict
from flwr.common import log
from flwr.common.constant import ErrorCode

import fedahp_plugins as ahp
from fedahp_flower import envelope, reporting
from fedahp_flower.envelope import OURS
from fedahp_flower.roster import Roster
from fedahp_flower.stopwatch import Stopwatch


class Exchange:
    """One at a time: `send`, `gather`, and then `take_uploads` or `take_scores`."""

    def __init__(self, server: ahp.Server, roster: Roster, timeout: float | None) -> None:
        self._server, self._timeout = server, timeout
        self.roster, self._stopwatch = roster, Stopwatch()
        self._asked: dict[int, Message] = {}
        self._notes: Mapping[str, Any] = {}
        self._grid: Any = None

    def timed(self, grid: Any) -> Any:
        """The grid to send through. Only sub-models need a change to Flower's way of waiting."""
        return self._stopwatch.watching(grid) if self._server.config.stragglers else grid

    def send(
        self, messages: Sequence[Message], notes: Mapping[str, Any], grid: Any
    ) -> list[Message]:
        """The messages of those that can take part, with a download under `notes["key"]`."""
        self._notes, self._grid = notes, grid
        asked = {message.metadata.dst_node_id: message for message in messages}
        strangers = {node: m for node, m in asked.items() if node not in self.roster.ids}
        problems = self.roster.greet(strangers, grid)
        self._asked = {node: message for node, message in asked.items() if node not in problems}
        if notes["train"]:
            self._server.begin_round(map(self.roster.id_of, self._asked))
        for node, problem in problems.items():
            self.leave_out(node, problem)
        messages = [self._coded(node) for node in self._asked]
        if notes["train"] and self.roster.secure:
            # The protocol's threshold is a share of the cohort, so these must count as dropouts.
            blank = envelope.as_record(envelope.seal(b""))
            for node in problems:
                content = RecordDict({**asked[node].content, notes["key"]: blank})
                messages.append(Message(content, node, asked[node].metadata.message_type))
        return messages

    def gather(self, replies: Iterable[Message], failures: Sequence[str]) -> list[Message]:
        """The replies in a fixed order, after a second try for nodes that lost their state.

        `failures` are errors that come without their node, as in the older API.
        """
        replies = list(replies)
        reasons = " ".join([*failures, *(str(r.error.reason) for r in replies if r.has_error())])
        named = {*map(int, re.findall(envelope.UNREADABLE.format(r"(\d+)"), reasons))}
        lost = {node: message for node, message in self._asked.items() if node in named}
        if self.roster.secure:  # no message fits between the protocol's stages
            lost = {}
        if again := lost.keys() - self.roster.greet(lost, self._grid):
            replies = [reply for reply in replies if node_of(reply) not in again]
            replies += self._grid.send_and_receive(
                [*map(self._coded, again)], timeout=self._timeout
            )
        errors = {node_of(r): envelope.gist(r.error.reason) for r in replies if r.has_error()}
        unnamed = " ".join(dict.fromkeys(map(envelope.gist, failures))) or "It did not reply."
        for node in self._asked.keys() - {node_of(r) for r in replies if r.has_content()}:
            self.leave_out(node, errors.get(node, unnamed))
        for reply in filter(Message.has_content, replies):
            self._server.count_bytes(up=plain_bytes(reply))
        return sorted(replies, key=lambda reply: self.roster.id_of(node_of(reply)))

    def take_uploads(self, replies: Sequence[Message]) -> list[Message]:
        """Give the server the uploads. A reply that cannot be used becomes an error."""
        notes = {}
        for reply in replies:
            with suppress(ahp.MessageError):  # reported below
                notes[node_of(reply)] = envelope.unseal(upload_of(reply))[1]
        seconds, taken = self._stopwatch.seconds(notes), []
        for reply in replies:
            node, data, problem = node_of(reply), upload_of(reply), None
            if data is not None:
                try:
                    upload = envelope.unseal(data)[0]
                    self._server.receive(self.roster.id_of(node), upload, seconds.get(node))
                    reporting.say_loader(self._server.run, bool(notes[node].get("compact")))
                except ahp.FedAHPError as error:
                    _warn(node, problem := str(error))
            elif reply.has_content() and not self._notes["each"]:
                self.leave_out(node, problem := "It has no arrays of the model's keys and shapes.")
            taken.append(as_error(reply, problem) if problem else reply)
        return taken

    def take_scores(self, replies: Iterable[Message]) -> None:
        """The strategy gets a node's metrics, whatever becomes of our copy of them."""
        for reply in filter(Message.has_content, replies):
            records = reply.content.config_records
            scores = [record.pop(OURS) for record in records.values() if OURS in record]
            records.pop(OURS, None)
            for score in scores:
                try:
                    client_id = self.roster.id_of(node_of(reply))
                    self._server.receive_score(client_id, envelope.unseal(score)[0])
                except ahp.FedAHPError as error:
                    _warn(node_of(reply), str(error))

    def _coded(self, node: int) -> Message:
        send = self._server.send if self._notes["train"] else self._server.send_evaluation
        notes, plain = dict(self._notes), self._asked[node]
        key = notes.pop("key")
        notes["noised"] |= self.roster.any_noised  # this round's greetings may have shown it
        download = envelope.seal(send(self.roster.id_of(node)), **notes)
        content = RecordDict({**plain.content, key: envelope.as_record(download)})
        kind, ttl, group = plain.metadata.message_type, plain.metadata.ttl, plain.metadata.group_id
        message = Message(content, node, kind, ttl=ttl, group_id=group)
        self._server.count_bytes(down=plain_bytes(message))
        return message

    def leave_out(self, node: int, reason: str) -> None:
        if self._notes["train"]:
            self._server.leave_out(self.roster.id_of(node), reason)
        _warn(node, reason)


def node_of(reply: Message) -> int:
    return reply.metadata.src_node_id


def upload_of(reply: Message) -> bytes | None:
    records = reply.content.values() if reply.has_content() else ()
    return next((data for data in map(envelope.from_record, records) if data is not None), None)


def with_arrays(reply: Message, arrays: ArrayRecord) -> Message:
    """A copy of a reply with these arrays in place of its upload."""
    records = {k: arrays if envelope.from_record(r) else r for k, r in reply.content.items()}
    return _remade(reply, RecordDict(records))


def plain_bytes(message: Message) -> int:
    """Of the arrays that travel beside our payload, or in its place."""
    records = message.content.array_records.values()
    return sum(record.count_bytes() for record in records if not envelope.from_record(record))


def as_error(reply: Message, reason: str) -> Message:
    return _remade(reply, Error(ErrorCode.UNKNOWN, reason))


def _remade(reply: Message, body: RecordDict | Error) -> Message:
    made: Message = Message(body, metadata=reply.metadata)  # type: ignore[call-overload]
    return made


def _warn(node: int, reason: str) -> None:
    log(WARNING, "FedAHP: node %d is left out of this round. %s", node, reason)
