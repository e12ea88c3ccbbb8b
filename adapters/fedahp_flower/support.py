"""Which strategies we can serve, and why not the others."""

from __future__ import annotations

import ast
import inspect
import textwrap
from typing import Any, NoReturn

import fedahp_plugins as ahp
from fedahp_flower import optimizers
from fedahp_flower.envelope import REFUSAL

#: By the name of Flower's class, which is the same in both of its APIs.
RULES: dict[str, optimizers.Rule | None] = {
    "FedAvg": None,
    "FedProx": None,
    "FedOpt": None,
    "FaultTolerantFedAvg": None,
    "FedAvgM": optimizers.momentum,
    "FedAdagrad": optimizers.adagrad,
    "FedAdam": optimizers.adam,
    "FedYogi": optimizers.yogi,
}
READS_UPDATES = "it needs each client's whole update, and ours are accurate only in their mean"
CHANGES_WEIGHTS = "it changes the weights after they are averaged, which our server would not see"


def refuse(strategy: object, reason: str) -> NoReturn:
    raise ahp.ConfigError(
        f"{type(strategy).__name__} {REFUSAL}: {reason}. Use FedAvg, FedProx, FedAvgM, FedAdam, "
        'FedYogi or FedAdagrad, write the rule as a FedAHP plugin, or set fedahp-method = "off".'
    )


def stock_class(strategy: object) -> type[Any]:
    """The nearest of the strategy's classes that is Flower's own."""
    return next(kind for kind in type(strategy).__mro__ if kind.__module__.startswith("flwr."))


def check(strategy: object, aggregate: str) -> None:
    """Refuse a strategy unless its method named `aggregate` is one of those in `RULES`."""
    stock = stock_class(strategy)
    if stock.__name__.startswith(("DifferentialPrivacy", "DPFedAvg")):
        refuse(strategy, "differential privacy must bound each update, and our rounding adds to it")
    if inspect.isabstract(stock):
        refuse(strategy, "it aggregates by a rule of its own, which may need whole updates")
    if stock.__name__ not in RULES:
        refuse(strategy, READS_UPDATES)
    kinds = type(strategy).__mro__
    for kind in kinds[: kinds.index(stock)]:
        if aggregate in vars(kind) and (reason := _objection(vars(kind)[aggregate], aggregate)):
            refuse(strategy, reason)


def _objection(override: Any, name: str) -> str | None:
    """What its source shows. What that misses is caught when it runs, at the cost of a round."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(override)))))
    except (OSError, TypeError, SyntaxError):
        return None
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    upward = [f for f in called if (s := ast.unparse(f)).startswith("super(") and s.endswith(name)]
    if not upward:
        return f"its {name} does not call super().{name}, so it averages by a rule of its own"
    if any(_reads_arrays(node) for node in nodes if node not in called):
        return READS_UPDATES
    averaged = {
        ast.unparse(node.targets[0].elts[0])
        for node in nodes
        if isinstance(node, ast.Assign)
        and isinstance(node.targets[0], ast.Tuple)
        and getattr(node.value, "func", None) in upward
    }
    for node in nodes:
        if isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple):
            first = node.value.elts[0]
            if isinstance(first, ast.Call):
                return CHANGES_WEIGHTS
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
            target = node.targets[0]
            if ast.unparse(getattr(target, "value", target)) in averaged:
                return CHANGES_WEIGHTS
    return None


def _reads_arrays(node: ast.AST) -> bool:
    """Whether this is how one reaches the arrays of a reply, in either API."""
    if isinstance(node, ast.Attribute):
        return node.attr in ("parameters", "array_records") and ast.unparse(node.value) != "self"
    return isinstance(node, ast.Subscript) and ast.unparse(node).endswith(
        (".content['arrays']", ".content[self.arrayrecord_key]")
    )
