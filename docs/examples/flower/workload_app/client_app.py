"""A node trains on the shard that its `partition-id` names."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

import fedahp_plugins as ahp
from fedahp_flower import fedahp_mod
from workload_app.task import task_of

app = ClientApp(mods=[fedahp_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    task, client = task_of(context), int(context.node_config["partition-id"])
    model, shard = _model(message, context), task.shard(client)
    metrics = task.trainer.train(model, shard, client, message.content["config"]["server-round"])
    content = {
        "arrays": ArrayRecord(model.state_dict()),
        "metrics": MetricRecord({**metrics, "num-examples": len(shard)}),
    }
    return Message(RecordDict(content), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    task, client = task_of(context), int(context.node_config["partition-id"])
    images = task.validation[client :: task.experiment.clients]
    metrics = task.trainer.evaluate(_model(message, context), images)
    content = {"metrics": MetricRecord({**metrics, "num-examples": len(images)})}
    return Message(RecordDict(content), reply_to=message)


def _model(message: Message, context: Context) -> nn.Module:
    model = task_of(context).trainer.make_model()
    ahp.load_state_dict(model, message.content["arrays"].to_torch_state_dict())
    return model
