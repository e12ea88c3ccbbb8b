"""The server's round, the model's versions, who holds what, and checkpoints."""
