import torch
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from peft import get_peft_model_state_dict, set_peft_model_state_dict

from fedahp_flower import FedAHPStrategy
from lora_app.task import get_model, held_out_loss, load

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    torch.manual_seed(0)
    model, rows = get_model(config), load(config)

    def evaluate(server_round, arrays):
        set_peft_model_state_dict(model, arrays.to_torch_state_dict())
        return MetricRecord({"eval_loss": held_out_loss(model, rows)})

    strategy = FedAvg(fraction_evaluate=0.0)
    strategy = FedAHPStrategy(strategy, run_config=context.run_config)
    initial = ArrayRecord(get_peft_model_state_dict(model))
    result = strategy.start(grid, initial, config["num-server-rounds"], evaluate_fn=evaluate)
    set_peft_model_state_dict(model, result.arrays.to_torch_state_dict())
    model.save_pretrained(config["save-path"])
