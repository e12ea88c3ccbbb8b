"""Flower's FedAvg, wrapped. The workload has one node for each of its clients."""

import time

from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from fedahp_flower import FedAHPStrategy
from workload_app.task import task_of

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    task = task_of(context)
    experiment, model = task.experiment, task.make_model()
    start = time.perf_counter()

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        metrics = task.evaluate(model, server_round)
        return MetricRecord({**metrics, "elapsed": time.perf_counter() - start})

    fedavg = FedAvg(
        fraction_train=experiment.cohort / experiment.clients,
        fraction_evaluate=float(context.run_config["fraction-evaluate"]),
        min_train_nodes=experiment.cohort,
        min_evaluate_nodes=1,
        min_available_nodes=experiment.clients,
    )
    strategy = FedAHPStrategy(fedavg, model, task.example_inputs, context.run_config)
    strategy.start(grid, ArrayRecord(model.state_dict()), experiment.rounds, evaluate_fn=evaluate)
