"""The parameters are a list: each layer's weight, then its bias."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

HELD_OUT, BATCH, WIDTHS = 300, 16, (64, 256, 128, 10)


def initial_parameters():
    parameters = []
    for index, shape in enumerate(pairwise(WIDTHS)):
        weight = jax.nn.initializers.he_normal()(jax.random.key(index), shape)
        parameters += [weight, jnp.zeros(shape[1])]
    return parameters


def load(rows):
    pixels, labels = load_digits(return_X_y=True)
    return pixels[rows].astype(np.float32) / 16, labels[rows]


def forward(parameters, x):
    for weight, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
        x = jax.nn.relu(x @ weight + bias)
    return x @ parameters[-2] + parameters[-1]


def cross_entropy(parameters, pixels, labels):
    return -jax.nn.log_softmax(forward(parameters, pixels))[jnp.arange(len(labels)), labels].mean()


@jax.jit
def step(parameters, pixels, labels):
    loss, gradients = jax.value_and_grad(cross_entropy)(parameters, pixels, labels)
    return jax.tree.map(lambda p, g: p - 0.1 * g, parameters, gradients), loss


def fit(parameters, pixels, labels, seed):
    order = np.random.default_rng(seed).permutation(len(labels))
    for batch in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
        parameters, loss = step(parameters, pixels[batch], labels[batch])
    return parameters, float(loss)


def accuracy(parameters):
    pixels, labels = load(slice(HELD_OUT))
    return float((forward(parameters, pixels).argmax(1) == labels).mean())
