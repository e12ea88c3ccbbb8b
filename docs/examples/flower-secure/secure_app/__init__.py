"""A workload of the `fedahp` command, under secure aggregation."""
