import jax
import numpy as np
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from fedahp_flower import FedAHPStrategy
from jax_app.task import accuracy, initial_parameters

app = ServerApp()


def evaluate(server_round, arrays):
    return MetricRecord({"accuracy": accuracy(arrays.to_numpy_ndarrays())})


@app.main()
def main(grid, context):
    config = context.run_config
    strategy = FedAvg(fraction_evaluate=0.0)
    strategy = FedAHPStrategy(strategy, run_config=context.run_config)
    initial = ArrayRecord(jax.device_get(initial_parameters()))
    result = strategy.start(grid, initial, config["num-server-rounds"], evaluate_fn=evaluate)
    np.savez(config["save-path"], *result.arrays.to_numpy_ndarrays())
