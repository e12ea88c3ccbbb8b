"""Hand a client's reply to the server."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from fedahp_plugins.errors import FedAHPError
from fedahp_plugins.hosting.turn import Reply
from fedahp_plugins.values import ClientId

if TYPE_CHECKING:
    from fedahp_plugins.server.server import Server

logger = logging.getLogger("fedahp")


def deliver(
    server: Server, client_id: ClientId, reply: Reply, seconds: float | None = None
) -> bool:
    """Whether the upload counts. If not, the server has the reason, and the round goes on."""
    if isinstance(reply, bytes):
        try:
            server.receive(client_id, reply, seconds)
            return True
        except FedAHPError as error:
            reply = str(error)
    server.leave_out(client_id, reply)
    logger.warning("client %r is left out of this round: %s", client_id, reply)
    return False
