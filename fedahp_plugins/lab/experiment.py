"""What is trained, on what and how; and the named workloads."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from fedahp_plugins import ConfigError
from fedahp_plugins.options import Options, nearest


class Experiment(Options):
    data: str = Field(
        default="fashion-mnist",
        description="mnist, fashion-mnist, cifar10, cifar100, digits, or a folder of images",
    )
    data_dir: str = Field(default="data", description="where torchvision keeps its downloads")
    image_size: int | None = Field(default=None, ge=4, description="resize images to this side")
    train_size: int | None = Field(
        default=None, ge=2, description="use only so many training images"
    )
    validation_size: int = Field(
        default=5000, ge=1, description="held out; at most a fifth of the data"
    )
    test_size: int | None = Field(default=None, ge=1, description="use only so many test images")
    model: str = Field(
        default="cnn", description="cnn, mlp, resnet18, resnet18-pretrained, or module:function"
    )
    partition: Literal["iid", "dirichlet", "two-class"] = Field(
        default="dirichlet", description="iid, dirichlet or two-class"
    )
    concentration: float = Field(default=0.5, gt=0, description="of the Dirichlet partition")
    clients: int = Field(default=100, ge=1)
    cohort: int = Field(default=30, ge=1, description="clients in each round")
    rounds: int = Field(default=100, ge=1)
    seconds: float | None = Field(
        default=None, gt=0, description="stop after this time, on the fleet's clock if there is one"
    )
    target_accuracy: float | None = Field(
        default=None, gt=0, le=1, description="stop when the smoothed test accuracy reaches this"
    )
    epochs: int = Field(default=1, ge=1, description="local epochs in each round")
    batch_size: int = Field(default=32, ge=1)
    optimizer: Literal["sgd", "adam", "adamw"] = Field(
        default="sgd", description="sgd, adam or adamw"
    )
    lr: float = Field(default=0.01, gt=0)
    momentum: float = Field(default=0.9, ge=0, lt=1)
    fleet: str | None = Field(default=None, description="a virtual clock: mixed, or a CSV file")
    clock: Literal["measured", "counted"] = Field(
        default="measured", description="measured processor time, or counted work, which repeats"
    )
    slow_classes: int = Field(
        default=0, ge=0, description="so many classes are on the fleet's slowest clients alone"
    )
    test_every: int = Field(
        default=1, ge=1, description="rounds between tests, before the last tenth"
    )

    def _check_together(self) -> None:
        if self.cohort > self.clients:
            raise ConfigError(
                f"A cohort of {self.cohort} cannot be drawn from {self.clients} clients. "
                "Lower cohort, or raise clients."
            )
        if self.slow_classes and not self.fleet:
            raise ConfigError("slow_classes needs to know which clients are slow. Name a fleet.")

    @property
    def open_ended(self) -> bool:
        """Whether `rounds` is only a limit."""
        return bool(self.seconds or self.target_accuracy)


#: A run to a time or an accuracy may take this many times its workload's rounds, unless told.
_MORE_ROUNDS = 25

WORKLOADS: dict[str, dict[str, Any]] = {
    "digits": {
        "data": "digits",
        "clients": 20,
        "cohort": 10,
        "rounds": 100,
        "epochs": 2,
        "lr": 0.03,
    },
    "fashion": {"test_every": 5},
    "mnist": {"data": "mnist", "rounds": 200, "epochs": 5, "test_every": 5},
    "resnet": {
        "data": "cifar10",
        "model": "resnet18",
        "clients": 50,
        "cohort": 10,
        "rounds": 40,
        "validation_size": 2000,
        "test_every": 4,
    },
    "finetune": {
        "data": "cifar10",
        "model": "resnet18-pretrained",
        "image_size": 64,
        "train_size": 5000,
        "validation_size": 500,
        "clients": 5,
        "cohort": 5,
        "rounds": 12,
        "lr": 0.001,
        "test_every": 4,
    },
    "wide": {"model": "mlp", "train_size": 30000, "rounds": 60, "test_every": 5},
    "silos": {
        "model": "mlp",
        "train_size": 16000,
        "clients": 4,
        "cohort": 4,
        "rounds": 25,
        "optimizer": "adam",
        "lr": 0.001,
        "test_every": 5,
    },
    "devices": {"model": "mlp", "clients": 5000, "cohort": 20, "rounds": 300, "test_every": 25},
}
WORKLOADS["fleet"] = WORKLOADS["resnet"] | {"fleet": "mixed", "test_every": 2}
WORKLOADS["finetune-adamw"] = WORKLOADS["finetune"] | {"optimizer": "adamw", "lr": 0.00005}


def workload(name: str, **changes: Any) -> Experiment:
    """A named workload. With fewer clients than its cohort, and no cohort given, all take part."""
    if name.lower() not in WORKLOADS:
        raise ConfigError(f"There is no workload '{name}'. {nearest(name, WORKLOADS)}")
    options = WORKLOADS[name.lower()]
    if "clients" in changes and "cohort" not in changes:
        clients = Experiment(clients=changes["clients"], cohort=1).clients
        changes["cohort"] = min(clients, Experiment(**options).cohort)
    experiment = Experiment(**options | changes)
    if experiment.open_ended and "rounds" not in changes:
        return experiment.replace(rounds=_MORE_ROUNDS * experiment.rounds)
    return experiment
