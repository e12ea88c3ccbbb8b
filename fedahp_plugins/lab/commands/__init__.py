"""One module for each subcommand of `fedahp`."""
