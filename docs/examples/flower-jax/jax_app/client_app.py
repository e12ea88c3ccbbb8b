import jax
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedahp_flower import fedahp_mod
from jax_app.task import HELD_OUT, fit, load

app = ClientApp(mods=[fedahp_mod])


@app.train()
def train(message, context):
    node = context.node_config
    pixels, labels = load(slice(HELD_OUT + node["partition-id"], None, node["num-partitions"]))
    seed = message.content["config"]["server-round"], node["partition-id"]
    parameters, loss = fit(message.content["arrays"].to_numpy_ndarrays(), pixels, labels, seed)
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(jax.device_get(parameters)), "metrics": metrics})
    return Message(content, reply_to=message)
