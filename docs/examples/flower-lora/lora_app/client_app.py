import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from peft import get_peft_model_state_dict, set_peft_model_state_dict

from fedahp_flower import fedahp_mod
from lora_app.task import fit, get_model, load

app = ClientApp(mods=[fedahp_mod])


@app.train()
def train(message, context):
    config, node = context.run_config, context.node_config
    model, rows = get_model(config), load(config, node)
    set_peft_model_state_dict(model, message.content["arrays"].to_torch_state_dict())
    torch.manual_seed(1000 * message.content["config"]["server-round"] + node["partition-id"])
    metrics = MetricRecord({"train_loss": fit(model, rows, config), "num-examples": len(rows)})
    arrays = ArrayRecord(get_peft_model_state_dict(model))
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
