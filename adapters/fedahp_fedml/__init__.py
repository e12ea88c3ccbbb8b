"""FedAHP for FedML jobs: use `FedAHPRunner` for `FedMLRunner`, and add a section to the YAML."""

from fedahp_fedml.runner import FedAHPRunner

__all__ = ["FedAHPRunner"]
