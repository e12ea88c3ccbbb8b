"""Flower's mod masks the vector that ours makes."""

from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp

from fedahp_flower import fedahp_mod


class Node(NumPyClient):
    def __init__(self, context: Context) -> None:
        self._context = context

    def fit(self, parameters, config):
        # Each of the protocol's messages starts a process, and only this one needs torch.
        import torch

        from secure_app.task import task_of

        task, client = task_of(self._context), int(self._context.node_config["partition-id"])
        model, shard = task.trainer.make_model(), task.shard(client)
        arrays = zip(model.state_dict(), map(torch.tensor, parameters), strict=True)
        model.load_state_dict(dict(arrays))
        task.trainer.train(model, shard, client, config["round"])
        return [tensor.numpy() for tensor in model.state_dict().values()], len(shard), {}


def client_fn(context: Context) -> Client:
    return Node(context).to_client()


app = ClientApp(client_fn, mods=[secaggplus_mod, fedahp_mod])
