"""Who the nodes are. Flower's node ids are random, and a seed needs ids that are not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from logging import WARNING

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

import fedahp_plugins as ahp
from fedahp_flower.envelope import GREETING, REFUSAL

_REMEDY = "Make the app with ClientApp(mods=[fedahp_mod]), with our mod first in the list."


class Roster:
    """Greets each node once, before its first download, to learn its `partition-id`."""

    def __init__(self, on_newcomer: Callable[[ahp.ClientId], None]) -> None:
        self.ids: dict[int, str] = {}
        self._nodes: dict[str, int] = {}
        self._on_newcomer = on_newcomer

    def admit(self, messages: Sequence[Message], grid: Grid, timeout: float) -> list[Message]:
        """Those of `messages` whose nodes can take part."""
        strangers = {
            m.metadata.dst_node_id: m for m in messages if m.metadata.dst_node_id not in self.ids
        }
        if strangers:
            self._greet(strangers, grid, timeout)
        return [message for message in messages if message.metadata.dst_node_id in self.ids]

    def _greet(self, strangers: dict[int, Message], grid: Grid, timeout: float) -> None:
        starting = not self.ids
        greetings = [_greeting(message) for message in strangers.values()]
        failures: dict[int, str] = {}
        for reply in grid.send_and_receive(greetings, timeout=timeout):
            node = reply.metadata.src_node_id
            if node not in strangers:  # the SuperLink answers for a node that is gone
                continue
            if reply.has_error():
                failures[node] = _gist(reply.error.reason or "")
            elif GREETING in reply.content.config_records:
                self._enrol(node, str(reply.content.config_records[GREETING].get("id", "")))
            else:
                failures[node] = "its handler answered in place of our mod"
        problems = {
            node: reason
            if REFUSAL in reason
            else f"It did not answer our greeting ({reason}), so it may lack our mod. {_REMEDY}"
            for node, reason in failures.items()
        }
        # Once training has begun, one node must not be able to end the run.
        for node, problem in problems.items() if starting else ():
            if REFUSAL in problem or len(problems) == len(strangers):
                raise ahp.ConfigError(f"The run cannot start, because of node {node}. {problem}")
        for node in strangers.keys() - self.ids.keys():
            problem = problems.get(node, "It did not answer our greeting in time.")
            log(WARNING, "FedAHP: node %d is left out of this round. %s", node, problem)

    def _enrol(self, node: int, partition: str) -> None:
        name = partition or f"node-{node}"
        earlier = self._nodes.get(name, node)
        if earlier != node:  # most likely this is its restart, but it may be a twin that lives on
            self._enrol(earlier, "")
        self.ids[node], self._nodes[name] = name, node
        self._on_newcomer(name)


def _greeting(message: Message) -> Message:
    """Of the same type, since a mod wraps only the handlers that an app has registered."""
    content = RecordDict({**message.content.config_records, GREETING: ConfigRecord()})
    return Message(content, message.metadata.dst_node_id, message.metadata.message_type)


def _gist(reason: str) -> str:
    """Ray puts whole tracebacks in a reason."""
    lines = [line.strip() for line in reason.splitlines() if line.strip()] or ["no reason given"]
    return next((line for line in reversed(lines) if REFUSAL in line), lines[-1])
