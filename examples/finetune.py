"""Fine-tunes a Llama model on a text file with LoRA. Run it again to resume from its checkpoint."""

import argparse
import functools
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
import safetensors.numpy
from _common import errors_as_exits, fail, first_line, refuse_unread, use_compilation_cache

from maxjax import DType, MaxjaxError, Tensor, models, nn, random
from maxjax import functional as F


class LoRA(nn.Module):
    """A linear layer plus a correction of low rank, which starts at zero."""

    def __init__(self, base: nn.Linear, rank: int, dropout: float) -> None:
        self.base = base
        self.dropout = nn.Dropout(dropout)
        self.down = nn.init.apply(nn.Linear(base.in_dim, rank, bias=False))
        self.up = nn.init.apply(nn.Linear(rank, base.out_dim, bias=False), nn.init.normal(0))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(self.dropout(x)))


def add_adapters(model: nn.Module, rank: int, dropout: float) -> None:
    """Freezes a model, and adapts the queries and values of each layer."""
    for layer in model.freeze().layers:
        attention = layer.self_attn
        attention.q_proj = LoRA(attention.q_proj, rank, dropout)
        attention.v_proj = LoRA(attention.v_proj, rank, dropout)


def window_loss(model: nn.Module, tokens: jax.Array, key: jax.Array) -> jax.Array:
    """Returns how badly each token of a window is predicted from those before it."""
    with random.using_key(key):
        return F.cross_entropy(model(tokens[None, :-1])[0], tokens[1:])


def save(path: Path, model: nn.Module, state: optax.OptState, done: int) -> None:
    """Writes the adapters and the optimizer's state. An interruption leaves the last file whole."""
    arrays = model.state_dict(frozen=False) | {"steps": done}
    arrays |= {f"optimizer.{i}": leaf for i, leaf in enumerate(jax.tree.leaves(state))}
    partial = path.with_name(f"{path.name}.partial")
    try:
        safetensors.numpy.save_file({name: np.asarray(x) for name, x in arrays.items()}, partial)
        partial.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        fail(f"cannot write {path}: {first_line(error)}")


def resume(path: Path, model: nn.Module, state: optax.OptState) -> tuple[optax.OptState, int]:
    """Loads the adapters, and returns the optimizer's state and the number of steps done."""
    leaves, structure = jax.tree.flatten(state)
    try:
        arrays = safetensors.numpy.load_file(path)
        done = int(arrays.pop("steps"))
        leaves = [jnp.asarray(arrays.pop(f"optimizer.{i}")) for i in range(len(leaves))]
        adapters = {name: arrays.pop(name) for name in model.state_dict(frozen=False)}
        refuse_unread(arrays)
        model.load_state_dict(model.state_dict() | adapters)
    except (OSError, KeyError, MaxjaxError, safetensors.SafetensorError) as error:
        fail(f"{path} is no checkpoint of this model and rank: {first_line(error)}")
    return structure.unflatten(leaves), done


def train(model: nn.Module, tokens: np.ndarray, options: argparse.Namespace) -> nn.Module:
    choices = {True: optax.adamw(options.learning_rate), False: optax.set_to_zero()}
    optimizer = optax.multi_transform(choices, nn.trainable)

    def loss(model: nn.Module, windows: jax.Array, key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, len(windows))
        return jax.vmap(functools.partial(window_loss, model))(windows, keys).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))  # or each step would copy the frozen weights
    def step(
        model: nn.Module, state: optax.OptState, windows: jax.Array, key: jax.Array
    ) -> tuple[nn.Module, optax.OptState, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(model, windows, key)
        updates, state = optimizer.update(gradients, state, model)
        return optax.apply_updates(model, updates), state, value

    state, done = optimizer.init(model), 0
    if options.checkpoint.exists():
        state, done = resume(options.checkpoint, model, state)
        print(f"resumed after step {done}")
    windows = np.lib.stride_tricks.sliding_window_view(tokens, options.length + 1)
    for number in range(done + 1, options.steps + 1):
        # The batch and the key depend on the step's number alone, so a resumed run is the same run.
        batch = np.random.default_rng([options.seed, number]).integers(
            0, len(windows), options.batch
        )
        key = jax.random.fold_in(jax.random.key(options.seed), number)
        model, state, value = step(model, state, windows[batch], key)
        print(f"step {number}: loss {value:.4f}", flush=True)
        if number % options.save_every == 0 or number == options.steps:
            save(options.checkpoint, model, state, number)
    return model


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file to learn from")
    add("--model", default=llama.DEFAULT_MODEL, help="a name on Hugging Face, or a folder")
    add("--checkpoint", type=Path, default="lora.safetensors", help="resumed from if it exists")
    add("--steps", type=int, default=50, help="in all, with those of earlier runs")
    add("--save-every", type=int, default=10, help="steps between checkpoints")
    add("--batch", type=int, default=2, help="windows in a step")
    add("--length", type=int, default=64, help="tokens in a window")
    add("--rank", type=int, default=8, help="of the adapters")
    add("--dropout", type=float, default=0.05, help="on the adapters' inputs")
    add("--learning-rate", type=float, default=1e-3, help="of AdamW")
    add("--seed", type=int, default=0, help="for the adapters, the batches and dropout")
    add("--prompt", help="a text to continue afterwards")
    options = parser.parse_args(arguments)
    if min(options.save_every, options.batch, options.length, options.rank) < 1:
        parser.error("--save-every, --batch, --length and --rank must be 1 or more")
    if min(options.steps, options.seed) < 0 or not 0 <= options.learning_rate < math.inf:
        parser.error("--steps, --seed and --learning-rate must be finite and not negative")
    if not 0 <= options.dropout < 1:
        parser.error("--dropout must be 0 or more, and less than 1")
    if not options.checkpoint.parent.is_dir():
        parser.error(f"--checkpoint: there is no folder {options.checkpoint.parent}")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    try:
        text = options.text.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        fail(f"cannot read {options.text}: {first_line(error)}")
    with errors_as_exits():
        model = models.load(options.model, dtype=DType.float32)
        tokens, context = np.array(model.encode(text), np.int32), model.config.context
    if len(tokens) <= options.length:
        fail(f"the text has {len(tokens)} tokens, but --length needs more than {options.length}.")
    if options.length > context:
        fail(f"--length must be at most the model's {context} positions.")
    random.set_seed(options.seed)
    add_adapters(model.module, options.rank, options.dropout)
    model.module = train(model.module, tokens, options).eval()
    if options.prompt:
        with errors_as_exits():
            count = min(40, max(model.max_tokens - len(model.encode(options.prompt)), 1))
            print(options.prompt + model.generate([options.prompt], count)[0].text)


if __name__ == "__main__":
    use_compilation_cache()
    main()
