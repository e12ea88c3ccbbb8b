"""FedAHP for a plain training loop in one process."""

from fedahp_loop.federation import Federation

__all__ = ["Federation"]
