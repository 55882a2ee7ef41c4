"""Trains a small network to read scikit-learn's handwritten digits, with jax.grad and optax."""

import argparse
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _common import use_compilation_cache
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from maxjax import Tensor, nn, random
from maxjax import functional as F

BATCH_SIZE = 64
OPTIMIZER = optax.adamw(learning_rate=3e-3)


class Classifier(nn.Module):
    """Maps `[batch, 64]` pixels to `[batch, 10]` logits."""

    def __init__(self, width: int = 128) -> None:
        self.hidden = nn.Linear(64, width)
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, 10)
        for layer in (self.hidden, self.output):  # they start out standard normal
            layer.weight /= math.sqrt(layer.in_dim)
            layer.bias = Tensor.zeros_like(layer.bias)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.output(F.gelu(self.norm(self.hidden(pixels))))


def cross_entropy(model: Classifier, pixels: jax.Array, labels: jax.Array) -> jax.Array:
    return -F.take_along_axis(F.logsoftmax(model(pixels)), labels[:, None]).mean()


@jax.jit
def step(
    model: Classifier, state: optax.OptState, pixels: jax.Array, labels: jax.Array
) -> tuple[Classifier, optax.OptState, jax.Array]:
    loss, gradients = jax.value_and_grad(cross_entropy)(model, pixels, labels)
    updates, state = OPTIMIZER.update(gradients, state, model)
    return optax.apply_updates(model, updates), state, loss


def train(pixels: np.ndarray, labels: np.ndarray, epochs: int, seed: int) -> Classifier:
    random.set_seed(seed)
    shuffler = np.random.default_rng(seed)
    model = Classifier()
    state = OPTIMIZER.init(model)
    for epoch in range(1, epochs + 1):
        # Whole batches only, so that `step` compiles once.
        order = shuffler.permutation(len(labels))[len(labels) % BATCH_SIZE :]
        losses = []
        for batch in order.reshape(-1, BATCH_SIZE):
            model, state, loss = step(model, state, pixels[batch], labels[batch])
            losses.append(loss)
        if epoch % 5 == 0 or epoch == epochs:
            print(f"epoch {epoch:3}: loss {np.mean(losses):.4f}")
    return model


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the batches")
    options = parser.parse_args(arguments)
    if min(options.epochs, options.seed) < 0:
        parser.error("--epochs and --seed must not be negative")
    pixels, labels = load_digits(return_X_y=True)
    train_pixels, test_pixels, train_labels, test_labels = train_test_split(
        pixels.astype(np.float32) / 16, labels, test_size=0.25, stratify=labels, random_state=0
    )
    model = train(train_pixels, train_labels, options.epochs, options.seed)
    accuracy = (model(jnp.asarray(test_pixels)).argmax(-1) == test_labels).mean()
    print(f"accuracy on {len(test_labels)} held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    use_compilation_cache()
    main()
