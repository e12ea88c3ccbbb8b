"""Make an optimizer that the user keeps between rounds train the weights that the model has now."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from fedahp_plugins.codec.layout import is_dense
from fedahp_plugins.errors import UsageError

_IN_VAIN = (
    "The optimizer holds other weights than those that train was given, so it trains nothing that "
    "is shared. Make the optimizer inside train, from that argument."
)


def retarget(optimizer: Optimizer, old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> None:
    """Give it the `new` weights for the `old` ones. A resized weight loses its momentum."""
    successors = {id(weight): new[name] for name, weight in old.items() if name in new}
    for group in optimizer.param_groups:
        for index, weight in enumerate(group["params"]):
            successor = group["params"][index] = successors.get(id(weight), weight)
            state = optimizer.state.pop(weight, None)
            if state is not None and successor.shape == weight.shape:
                optimizer.state[successor] = state


@dataclass(frozen=True)
class _LastUse:
    client: str
    model: weakref.ref[nn.Module]
    weights: Mapping[str, Tensor]


class KeptOptimizers:
    """For a host that makes a new model for each turn."""

    def __init__(self) -> None:
        self._uses = weakref.WeakKeyDictionary[Optimizer, _LastUse]()
        self._last_client: str | None = None

    @contextmanager
    def following(self, client: str, model: nn.Module) -> Iterator[None]:
        """Around training: this client's optimizers move to `model`, as do any that all share."""
        use = _LastUse(client, weakref.ref(model), dict(model.named_parameters()))
        for optimizer, last in list(self._uses.items()):
            # A user who kept the old model too may mean to train that one.
            if last.client in (client, self._last_client) and last.model() is None:
                retarget(optimizer, last.weights, use.weights)
                self._uses[optimizer] = _LastUse(last.client, use.model, use.weights)
        before = _fingerprint(model)
        with watching_optimizers(use.weights.values()) as steps:
            yield
        if steps.beside and not steps.on_ours and _fingerprint(model) == before:
            raise UsageError(_IN_VAIN)
        for optimizer in steps.on_ours:
            self._uses[optimizer], self._last_client = use, client
        model.zero_grad()


@dataclass
class Steps:
    on_ours: set[Optimizer] = field(default_factory=set)
    #: Whether any other optimizer stepped.
    beside: bool = False


@contextmanager
def watching_optimizers(weights: Iterable[Tensor]) -> Iterator[Steps]:
    """Notes which optimizers train `weights`. One that misses their gradients raises."""
    unclaimed = {id(weight): weight for weight in weights}
    ours, thread = set(unclaimed), threading.get_ident()
    steps = Steps()

    def check(optimizer: Optimizer, *_: object) -> None:
        if optimizer in steps.on_ours or threading.get_ident() != thread:
            return
        held = [weight for group in optimizer.param_groups for weight in group["params"]]
        if not ours.isdisjoint(map(id, held)):
            steps.on_ours.add(optimizer)
            for weight in held:
                unclaimed.pop(id(weight), None)
        elif not _have_gradients(held) and _have_gradients(unclaimed.values()):
            raise UsageError(_IN_VAIN)
        else:
            steps.beside = True

    with register_optimizer_step_post_hook(check):
        yield steps


def _fingerprint(model: nn.Module) -> list[float]:
    weights = [w.detach() for w in model.parameters() if w.requires_grad and is_dense(w)]
    return [float(value) for w in weights for value in (w.sum().abs(), w.norm())]


def _have_gradients(weights: Iterable[Tensor]) -> bool:
    return any(weight.grad is not None and bool(weight.grad.any()) for weight in weights)
