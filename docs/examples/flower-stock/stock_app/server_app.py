import torch
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from stock_app.task import accuracy, make_model

app = ServerApp()


def evaluate(server_round, arrays):
    model = make_model()
    model.load_state_dict(arrays.to_torch_state_dict())
    return MetricRecord({"accuracy": accuracy(model)})


@app.main()
def main(grid, context):
    model = make_model()
    strategy = FedAvg(fraction_evaluate=0.0)
    rounds = context.run_config["num-server-rounds"]
    result = strategy.start(grid, ArrayRecord(model.state_dict()), rounds, evaluate_fn=evaluate)
    torch.save(result.arrays.to_torch_state_dict(), "final_model.pt")
