"""The `fedahp` command. Each subcommand is a module with `add_arguments` and `main`."""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from fedahp_plugins import FedAHPError

_COMMANDS = {
    "run": "train one method on real data",
    "compare": "train methods, seeds and option values on the same partitions",
    "report": "turn run logs into one HTML page and a CSV",
    "check": "say what of a model will shrink, and the bytes to expect",
    "demo": "train FedAvg and FedAHP side by side, with nothing to download",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("fedahp", description="Cheap federated learning.")
    commands = parser.add_subparsers(dest="command", required=True)
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        for name, purpose in _COMMANDS.items():
            subparser = commands.add_parser(
                name, help=purpose, description=purpose, allow_abbrev=False
            )
            if name in argv[:1]:  # so that --help need not wait for torch
                command = import_module(f"fedahp_plugins.lab.commands.{name}")
                command.add_arguments(subparser)
                argv = [name, *getattr(command, "expand", list)(list(argv[1:]))]
        arguments, unknown = parser.parse_known_args(argv)
        if unknown:
            from fedahp_plugins.options import nearest

            flags = commands.choices[arguments.command]._option_string_actions
            hint = nearest(unknown[0].partition("=")[0], flags, list_all=False)
            parser.exit(2, f"fedahp: There is no option '{unknown[0]}'. {hint}\n")
        command.main(arguments)
    except FedAHPError as error:
        print(f"fedahp: {error}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        print(f"fedahp: {error}. Install fedahp-plugins with its 'lab' extra.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
