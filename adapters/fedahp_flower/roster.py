"""Who the nodes are. Flower's node ids are random, and a seed needs ids that are not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

import fedahp_plugins as ahp
from fedahp_flower.envelope import GREETING, gist

_REMEDY = "Make the app with ClientApp(mods=[fedahp_mod]), with our mod first in the list."
_SECURE_REMEDY = "For secure aggregation, begin the mods with [secaggplus_mod, fedahp_mod]."


class Roster:
    """Greets a node before its first download, to learn its `partition-id` and what it holds."""

    def __init__(
        self, server: ahp.Server, timeout: float, names: Sequence[str], secure: bool
    ) -> None:
        """`names` are those of the app's arrays, if they are a list that nodes may hold."""
        self.ids: dict[int, str] = {}
        #: Whether the run has secure aggregation. Nodes then do not say who they are.
        self.secure = secure
        #: Whether a node has local privacy, which puts no noise on its scores.
        self.any_noised = False
        self._nodes: dict[str, int] = {}
        self._training_type: str | None = None
        self._server, self._timeout, self._names = server, timeout, names

    def id_of(self, node: int) -> str:
        return self.ids.get(node, f"node-{node}")

    def note_training(self, message: Message) -> None:
        self._training_type = message.metadata.message_type

    def greet(self, messages: Mapping[int, Message], grid: Grid) -> dict[int, str]:
        """Greet the nodes that `messages` are for. Gives the problem of each that cannot join."""
        if not messages:
            return {}
        starting = not self.ids
        problems = dict.fromkeys(messages, "It did not answer our greeting in time.")
        refusals, remedy = 0, _SECURE_REMEDY if self.secure else _REMEDY
        recipes = self._server.run.quantised.recipes.values()
        ours = {
            "names": list(self._names),
            "secure": self.secure,
            "checksums": [recipe for recipe in recipes if isinstance(recipe, int)],
        }
        greetings = [self._greeting(message, ours) for message in messages.values()]
        for reply in grid.send_and_receive(greetings, timeout=self._timeout):
            node = reply.metadata.src_node_id
            if node not in problems:  # the SuperLink answers for a node that is gone
                continue
            if reply.has_content() and GREETING in reply.content.config_records:
                try:
                    self._welcome(node, reply.content.config_records[GREETING])
                    del problems[node]
                except (ahp.MessageError, ahp.ModelError) as error:
                    if starting and self._server.config.is_summed and type(error) is ahp.ModelError:
                        raise
                    problems[node] = str(error)
                    self._nodes.pop(self.ids.pop(node), None)  # so that it is greeted again
                continue
            refusals += 1
            reason = gist(reply.error.reason) if reply.has_error() else "its handler answered"
            problems[node] = (
                f"It did not answer our greeting ({reason}), so it may lack our mod. {remedy}"
            )
        # Once training has begun, a few nodes must not be able to end the run.
        if starting and refusals == len(messages):
            node, problem = problems.popitem()
            raise ahp.ConfigError(f"The run cannot start, because of node {node}. {problem}")
        return problems

    def _welcome(self, node: int, answer: Mapping[str, Any]) -> None:
        if node not in self.ids:
            self._enrol(node, str(answer.get("id", "")))
        self._server.forget(self.ids[node])
        if "noised" in answer:
            self.any_noised = True
            message = "a node has LocalDpMod, so nodes' losses and scores steer nothing"
            self._server.run.say("privacy", message, once=True)
        if "holds" in answer:
            self._server.greet(self.ids[node], answer["holds"])

    def _enrol(self, node: int, partition: str) -> None:
        name = partition or f"node-{node}"
        earlier = self._nodes.get(name, node)
        if earlier != node:  # most likely this is its restart, but it may be a twin that lives on
            self._enrol(earlier, "")
        self.ids[node], self._nodes[name] = name, node

    def _greeting(self, message: Message, ours: Mapping[str, Any]) -> Message:
        """Of training's type, since a mod wraps only registered handlers, and LocalDpMod that one.

        `secaggplus_mod` lets no training message pass, but in its API a mod wraps all types.
        """
        record = ConfigRecord({key: value for key, value in ours.items() if value})
        content = RecordDict({**message.content.config_records, GREETING: record})
        kind = self._training_type or message.metadata.message_type
        return Message(
            content, message.metadata.dst_node_id, MessageType.QUERY if self.secure else kind
        )
