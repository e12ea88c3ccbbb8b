"""The app's central evaluation: Flower calls it once a round, and the guard may need more."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from flwr.app import ArrayRecord

from fedahp_flower.arrays import same_arrays


class Evaluation:
    def __init__(
        self,
        evaluate: Callable[[int, ArrayRecord], Any],
        as_metrics: Callable[[Any], Mapping[str, Any]],
    ) -> None:
        self._evaluate, self._as_metrics = evaluate, as_metrics
        #: The last call.
        self.round, self._arrays = -1, ArrayRecord()
        self.result: Any = None

    def has_scored(self, server_round: int) -> bool:
        return self.round == server_round and bool(self.result)

    def of(self, server_round: int, arrays: ArrayRecord) -> Mapping[str, Any] | None:
        """Call the app, unless its last call was for just this."""
        if self.round != server_round or not same_arrays(arrays, self._arrays):
            self.result = self._evaluate(server_round, arrays.copy())
            self.round, self._arrays = server_round, arrays
        return self._as_metrics(self.result) if self.result else None
