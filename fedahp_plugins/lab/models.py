"""The models that the command knows by name, and the user's own."""

from __future__ import annotations

import inspect
import sys
from collections import OrderedDict
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedahp_plugins import ConfigError
from fedahp_plugins.options import nearest

_PRETRAINED = "timm/resnet18.a1_in1k"


def paper_cnn(num_classes: int = 10, in_channels: int = 1, image_size: int = 28) -> nn.Module:
    """FedAHP's network for MNIST. Pooling before the ReLU gives the same result, faster."""
    side = ((image_size - 4) // 2 - 4) // 2
    if side < 1:
        raise ConfigError(f"The CNN needs 16 pixels a side, not {image_size}. Set image_size.")
    layers = OrderedDict(
        conv1=nn.Conv2d(in_channels, 10, 5),
        pool1=nn.MaxPool2d(2),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(10, 20, 5),
        pool2=nn.MaxPool2d(2),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        fc1=nn.Linear(20 * side * side, 50),
        relu3=nn.ReLU(),
        fc2=nn.Linear(50, num_classes),
    )
    model: Any = nn.Sequential(layers)
    model.to(memory_format=torch.channels_last)
    return model  # type: ignore[no-any-return]


def mlp(num_classes: int = 10, in_channels: int = 1, image_size: int = 28) -> nn.Module:
    """Two hidden layers of 256."""
    layers = OrderedDict(
        flatten=nn.Flatten(),
        fc1=nn.Linear(in_channels * image_size * image_size, 256),
        relu1=nn.ReLU(),
        fc2=nn.Linear(256, 256),
        relu2=nn.ReLU(),
        fc3=nn.Linear(256, num_classes),
    )
    return nn.Sequential(layers)


def resnet18(num_classes: int = 10, in_channels: int = 3) -> nn.Module:
    from torchvision import models

    model: nn.Module = models.resnet18(num_classes=num_classes)
    if in_channels != 3:
        model.conv1 = nn.Conv2d(in_channels, 64, 7, stride=2, padding=3, bias=False)
    return model


def pretrained_resnet18(num_classes: int = 10, in_channels: int = 3) -> nn.Module:
    """ImageNet weights from the Hugging Face Hub, under a new head."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    try:
        weights = load_file(hf_hub_download(_PRETRAINED, "model.safetensors"))
    except Exception as error:  # the hub's errors share no base class
        raise ConfigError(f"Cannot download {_PRETRAINED} ({error}). Check the network.") from error
    if in_channels == 1:
        weights["conv1.weight"] = weights["conv1.weight"].sum(1, keepdim=True)
    model = resnet18(num_classes, in_channels)
    model.load_state_dict({k: w for k, w in weights.items() if not k.startswith("fc.")}, False)
    return model


_NAMED = {
    "cnn": paper_cnn,
    "mlp": mlp,
    "resnet18": resnet18,
    "resnet18-pretrained": pretrained_resnet18,
}


def build(name: str, **facts: int) -> Any:
    """Call the model's function with those of `facts` that it has parameters for."""
    factory: Any = _NAMED.get(name.lower()) or _import(name)
    parameters = inspect.signature(factory).parameters
    arguments = {key: value for key, value in facts.items() if key in parameters}
    if "num_classes" in facts and any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
        arguments["num_classes"] = facts["num_classes"]  # as torchvision's builders take it
    try:
        return factory(**arguments)
    except TypeError as error:
        raise ConfigError(
            f"Calling {name} with {arguments} failed: {error}. Name a function that needs no "
            f"arguments beyond {sorted(facts)}."
        ) from error


def _import(name: str) -> Any:
    module, _, function = name.rpartition(":")
    if not module:
        raise ConfigError(f"'{name}' is no module:function, nor a model. {nearest(name, _NAMED)}")
    path = Path(module)
    folder, module = (path.parent, path.stem) if path.suffix == ".py" else (Path(), module)
    if str(folder.resolve()) not in sys.path:
        sys.path.append(str(folder.resolve()))
    try:
        return getattr(import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"Cannot load {name}: {error}. Name a module that is installed or in this folder, "
            "and a function in it that returns the model."
        ) from error
