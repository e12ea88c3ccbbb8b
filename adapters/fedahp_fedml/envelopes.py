"""What we put in FedML's messages, beside its own fields. MQTT carries it as JSON."""

from fedahp_plugins import FedAHPError

#: From a client that comes online, it is a token of that connection.
#: In a download it is (ticket, round index, number of rounds), and the answer returns the ticket.
KEY = "fedahp"
#: With the token: `Client.greeting`, in Base64.
GREETING = "fedahp_greeting"
#: With FedML's FINISH, and with the two statuses below.
REASON = "fedahp_reason"
#: A client's status when it has raised. FedML has none, and would wait for ever.
FAILED = "FEDAHP_FAILED"
#: A client's status when it cannot take its download.
UNREADABLE = "FEDAHP_UNREADABLE"


def reason_for(error: BaseException) -> str:
    """To tell the other side. The text of an error from the user's code can quote its data."""
    is_ours = isinstance(error, FedAHPError) and error.__cause__ is None
    return str(error) if is_ours else f"See the {type(error).__name__} in its log."
