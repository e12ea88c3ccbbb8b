"""What we put in FedML's messages, beside its own fields. MQTT carries it as JSON."""

#: From a client that comes online, it is a token of that process.
#: In a download it is (ticket, round index, number of rounds), and an upload returns the ticket.
#: With FedML's FINISH, or the status FAILED, it is the reason.
KEY = "fedahp"
#: A client's status when it has raised. FedML has none, and would wait for ever.
FAILED = "FEDAHP_FAILED"
