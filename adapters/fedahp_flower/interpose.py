"""Put our steps in a strategy for a while, so that the code of its subclass still runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import fedahp_plugins as ahp
from fedahp_flower.support import READS_UPDATES, stock_class


@contextmanager
def before(strategy: object, **methods: Callable[..., Any]) -> Iterator[None]:
    """Calls of these methods on the strategy come to us instead."""
    shadowed = {name: vars(strategy)[name] for name in methods if name in vars(strategy)}
    vars(strategy).update(methods)
    try:
        yield
    finally:
        for name in methods:
            delattr(strategy, name)
        vars(strategy).update(shadowed)


@contextmanager
def beneath(strategy: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """`method` takes the place of Flower's own, where a subclass's `super()` finds it."""
    own, stock = type(strategy), stock_class(strategy)
    ours = type(own.__name__, (stock,), {name: lambda _, *args, **kwargs: method(*args, **kwargs)})
    strategy.__class__ = ours if own is stock else type(own.__name__, (own, ours), {})
    try:
        yield
    except (TypeError, ValueError) as error:  # what Flower raises on reading our payload as arrays
        if own is not stock and not isinstance(error, ahp.FedAHPError):
            error.add_note(
                f"If {own.__name__}.{name} read a client's arrays, it cannot be used with FedAHP: "
                f'{READS_UPDATES}. Set fedahp-method = "off".'
            )
        raise
    finally:
        strategy.__class__ = own
