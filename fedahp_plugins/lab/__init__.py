"""The `fedahp` command: data, models and simulated federations. It needs the `lab` extra."""
