"""Any workload of the `fedahp` command, as a Flower app."""
