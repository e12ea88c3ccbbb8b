from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from stock_app.task import HELD_OUT, fit, load, make_model

app = ClientApp()


@app.train()
def train(message, context):
    model = make_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    node = context.node_config
    pixels, labels = load(slice(HELD_OUT + node["partition-id"], None, node["num-partitions"]))
    metrics = MetricRecord({"train_loss": fit(model, pixels, labels), "num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
