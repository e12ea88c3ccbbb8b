"""Options as command-line flags. Values stay text here: the option classes check them."""

from __future__ import annotations

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from fedahp_plugins.options import Options


def add_flags(parser: ArgumentParser, options: type[Options], title: str, *skip: str) -> None:
    group = parser.add_argument_group(title)
    for name, field in options.model_fields.items():
        if name not in skip:
            switch: dict[str, Any] = (
                {"nargs": "?", "const": "true"} if field.annotation is bool else {}
            )
            flag = "--" + name.replace("_", "-")
            group.add_argument(
                flag, default=SUPPRESS, metavar="X", help=field.description, **switch
            )


def given(arguments: Namespace, options: type[Options]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in options.model_fields}


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"should be a whole number from 1 up, not '{text}'")
    return int(text)
