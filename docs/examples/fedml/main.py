"""A FedML job on scikit-learn's handwritten digits. docs/fedml.md says how to start it."""

import fedml
import torch
from sklearn.datasets import load_digits
from torch import nn

from fedahp_fedml import FedAHPRunner


def load_data(args):
    """FedML's list of eight, with the images dealt out evenly."""
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)

    def batches(rows):
        return [(images[part], labels[part]) for part in rows.split(args.batch_size)]

    def by_client(rows):
        return dict(enumerate(rows.tensor_split(args.client_num_in_total)))

    train, test = torch.randperm(len(labels)).tensor_split([1400])
    sizes = {client: len(rows) for client, rows in by_client(train).items()}
    local = [{c: batches(rows) for c, rows in by_client(part).items()} for part in (train, test)]
    return [len(train), len(test), batches(train), batches(test), sizes, *local, 10]


def make_model():
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 16, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )


if __name__ == "__main__":
    # Optional: without these arguments and this line, fedml.init calls FedML's cloud.
    fedml.core.mlops.fetch_config = lambda *_: None
    args = fedml.init(check_env=False, should_init_logs=False)

    device = fedml.device.get_device(args)
    dataset, model = load_data(args), make_model()
    runner = FedAHPRunner(args, device, dataset, model)
    runner.run()

    for report in runner.reports:
        print(report, *(event.message for event in report.events), sep="\n    ")
    correct = sum(int((model.cpu()(x).argmax(1) == y).sum()) for x, y in dataset[3])
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"final model: accuracy {correct / dataset[1]:.4f}, {size:,} parameters")
