"""What the wrappers for both APIs share. Without a session, they only pass calls on."""

from __future__ import annotations

from typing import Any

from flwr.app import ArrayRecord
from torch import nn

import fedahp_plugins as ahp
from fedahp_flower import shared
from fedahp_flower.arrays import is_positional
from fedahp_flower.privacy import arrangement_of
from fedahp_flower.session import Job, Session, step_aside
from fedahp_flower.summed import SummedSession
from fedahp_plugins.structure.export import export_or_warn


class Wrapper:
    def __init__(self, strategy: Any, model: nn.Module | None, job: Job | None) -> None:
        """`job` is None if we are off."""
        self.strategy, self._model, self._job = strategy, model, job
        self._started: Session | None = None
        #: The last that the app was seen to hold.
        self._arrays = ArrayRecord()

    def __getattr__(self, name: str) -> Any:
        if name == "strategy":  # a copy in the making has none yet
            raise AttributeError(name)
        return getattr(self.strategy, name)

    @property
    def server(self) -> ahp.Server | None:
        """Ours, once the run has started and unless we are off."""
        return self._session.server if self._session else None

    @property
    def model(self) -> Any:
        """The current model, compact; after the run, the final one. Without a model, its arrays."""
        if self._session and self._session.has_model:
            return self._session.server.model
        arrays = self._session.arrays() if self._session else self._arrays
        if self._model is not None:
            return shared.loaded(self._model, arrays, ()) if arrays else self._model
        values = arrays.to_numpy_ndarrays()
        return values if is_positional(arrays) else dict(zip(arrays, values, strict=True))

    @property
    def _session(self) -> Session | None:
        return self._started if self._started and self._started.is_on else None

    def _begin(self, arrays: ArrayRecord, *details: Any) -> None:
        self._started = None
        if self._job and shared.holds_weights(arrays):
            privacy = arrangement_of(self.strategy, self._job.settings.config)
            kind = SummedSession if privacy.secure or privacy.central else Session
            self._started = kind(self._job, privacy, arrays, *details)
        elif self._job:
            step_aside(self._job, "the initial arrays hold no floating-point weights")

    def _finish(self) -> None:
        if self._session:
            self._session.finish()
        elif self._job and self._job.settings.export:
            export_or_warn(self.model, self._job.example_inputs, self._job.settings.export)
