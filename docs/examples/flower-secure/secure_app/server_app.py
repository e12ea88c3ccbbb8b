"""Flower's FedAvg, wrapped, in Flower's own secure workflow."""

import torch
from flwr.app import Context
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp

from fedahp_flower import FedAHPStrategy
from secure_app.task import task_of

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    task, config = task_of(context), context.run_config
    model = task.make_model()

    def evaluate(server_round, parameters, _):
        arrays = zip(model.state_dict(), map(torch.tensor, parameters), strict=True)
        model.load_state_dict(dict(arrays))
        metrics = task.trainer.evaluate(model, task.validation)
        return metrics.pop("loss"), metrics

    fedavg = FedAvg(
        fraction_evaluate=0.0,
        min_fit_clients=int(config["nodes"]),
        min_available_clients=int(config["nodes"]),
        initial_parameters=ndarrays_to_parameters([t.numpy() for t in model.state_dict().values()]),
        on_fit_config_fn=lambda server_round: {"round": server_round},
        evaluate_fn=evaluate,
    )
    strategy = FedAHPStrategy(fedavg, model, task.example_inputs, config)
    rounds = ServerConfig(int(config["num-server-rounds"]))
    secure = SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2)
    DefaultWorkflow(fit_workflow=secure)(grid, LegacyContext(context, rounds, strategy))
