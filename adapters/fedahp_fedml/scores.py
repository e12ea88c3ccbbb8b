"""Run the user's `test` methods, and read metrics in what they return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fedml.core import Context
from fedml.cross_silo.server.fedml_aggregator import FedMLAggregator

from fedahp_fedml.job import Job

_COUNTS = {
    "accuracy": "test_correct",
    "loss": "test_loss",
    "precision": "test_precision",
    "recall": "test_recall",
}


def with_test_data(job: Job, aggregator: Any) -> FedMLAggregator:
    """FedML's wrapper, which knows which data the aggregator's `test` and `test_all` get."""
    data, args = job.data, job.args
    aggregator.set_id(0)
    return FedMLAggregator(
        data.train,
        data.test,
        data.train_size,
        data.local_train,
        data.local_test,
        data.sizes,
        args.client_num_per_round,
        job.device,
        args,
        aggregator,
    )


def aggregator_score(wrapped: FedMLAggregator, is_result: bool) -> Any:
    if is_result:
        wrapped.test_on_server_for_all_clients(wrapped.args.round_idx)
        result = Context().get(Context.KEY_METRICS_ON_AGGREGATED_MODEL)
    else:
        result = wrapped.aggregator.test(wrapped.val_global, wrapped.device, wrapped.args)
    if isinstance(result, tuple | list):
        return dict(zip(("accuracy", "loss"), result, strict=False))
    return from_counts([result]) or result


def from_counts(results: Sequence[Any]) -> dict[str, float]:
    """Pool results in the form of FedML's trainers: `test_correct` and its kin, and a total."""
    counts = [r for r in results if isinstance(r, Mapping) and r.get("test_total")]
    return {
        metric: float(sum(c[key] for c in counts) / sum(c["test_total"] for c in counts))
        for metric, key in _COUNTS.items()
        if counts and all(key in c for c in counts)
    }
