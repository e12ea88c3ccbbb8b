import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

HELD_OUT = 300


def make_model():
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def load(rows):
    pixels, labels = load_digits(return_X_y=True)
    return torch.tensor(pixels[rows] / 16).float(), torch.tensor(labels[rows])


def fit(model, pixels, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for batch in torch.randperm(len(labels)).split(16):
        optimizer.zero_grad()
        loss = cross_entropy(model(pixels[batch]), labels[batch])
        loss.backward()
        optimizer.step()
    return loss.item()


def accuracy(model):
    pixels, labels = load(slice(HELD_OUT))
    return (model(pixels).argmax(1) == labels).float().mean().item()
