"""Draws a token from logits. It is here because a draw may take its key from a graph."""

import functools
import inspect
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import composite, op_with
from maxjax._dispatch.handles import Handle, described
from maxjax._dispatch.storage import location
from maxjax._graph.keys import key_for
from maxjax._kit.checks import require
from maxjax._kit.dtypes import as_float, at_least_float32, check_real, index_dtype
from maxjax._kit.op import Spec
from maxjax._kit.padding import true_shape, with_tail
from maxjax._kit.roles import Exact
from maxjax._kit.shapes import is_static, is_tensor, show
from maxjax._kit.sizes import check_broadcasts_to
from maxjax._kit.traits import Sized
from maxjax._types.arrays import ArrayLike, Shaped, TensorLike
from maxjax.errors import ArgumentError, ShapeError, UsageError
from maxjax.ops import ordering
from maxjax.ops._shared.drawing import by_true_position, unless_indexed
from maxjax.ops._tuned._lowering import lowering


@composite
def sample(
    logits: TensorLike,
    temperature: TensorLike = 1.0,
    *,
    top_k: int | None = None,
    top_p: TensorLike | None = None,
    min_p: TensorLike | None = None,
    key: ArrayLike | None = None,
) -> Array:
    """Draws an int64 index from `softmax(logits / temperature)` along the last axis, which goes.

    The filters apply in the order below, each to what the one before has left. The likeliest index
    always stays. `temperature`, `top_p` and `min_p` may be tensors, with a value for each row.

    Args:
        logits: `[..., vocabulary]`. An index whose logit is -inf is never drawn.
        temperature: 0 takes the first largest logit. As a number, it then needs no key.
        top_k: Keeps this many of the likeliest. 0 keeps all.
        top_p: Keeps the fewest of the likeliest whose probabilities reach it, and their equals.
        min_p: Keeps those that are at least this fraction as likely as the likeliest.
        key: A `jax.random` key to use in place of the global state.

    Raises:
        ValueError: If a row holds NaN, or nothing but -inf.

    Example:
        >>> logits = jnp.log(jnp.array([[0.1, 0.6, 0.3]] * 100))
        >>> sorted(set(F.sample(logits, top_p=0.8, key=jax.random.key(0)).tolist()))
        [1, 2]
    """
    check_options(temperature, top_k, top_p, min_p)
    if isinstance(temperature, numbers.Real) and temperature == 0:
        return _likeliest(logits)  # type: ignore[return-value]
    device = location(described(logits)) if isinstance(logits, Handle) else None
    return _draw(logits, *key_for(key, device), temperature, top_k or None, top_p, min_p)  # type: ignore[return-value]


def check_options(temperature: object, top_k: object, top_p: object, min_p: object) -> None:
    options = {"temperature": temperature, "top_p": top_p, "min_p": min_p}
    for name, value in options.items():
        if isinstance(value, numbers.Real):
            if not _is_allowed(name, float(value)):
                raise ArgumentError(f"{_demand(name)}, got {value}.")
        elif not is_tensor(value) and (value is not None or name == "temperature"):
            raise UsageError(f"{name} must be a number or a tensor, got {value!r}.")
    if top_k is not None and not (isinstance(top_k, numbers.Integral) and int(top_k) >= 0):
        raise ArgumentError(f"top_k must be an int, 0 or more, got {top_k!r}.")


def _is_allowed(name: str, value: float | Array) -> bool | Array:
    return (value >= 0) & (value < math.inf if name == "temperature" else value <= 1)


def _demand(name: str) -> str:
    return f"{name} must be {'finite, and 0 or more' if name == 'temperature' else 'from 0 to 1'}"


def _rule(logits: Shaped) -> Spec:
    check_real(logits=logits)
    if not logits.shape or logits.shape[-1] == 0:
        raise ShapeError(f"logits must be [..., 1 or more], got shape {show(logits.shape)}.")
    return Spec(logits.shape[:-1], index_dtype())


def _scores(logits: Array) -> Array:
    """Returns the logits as floats in which no padding can win, once they are checked."""
    _rule(logits)
    shape = true_shape(logits)
    scores = with_tail(at_least_float32(as_float(logits)), -math.inf, [-1], shape)
    # XLA's maximum does not reliably pass a NaN on.
    ok = (scores > -math.inf).any(-1) & ~jnp.isnan(scores).any(-1)
    message = "a row of logits holds NaN, or nothing but -inf."
    require(with_tail(ok, True, shape=shape[:-1]), message, error=ArgumentError)
    return scores


@op_with(name="sample", id="sample_likeliest", rule=_rule, axes=Sized())
def _likeliest(logits: Exact) -> Array:
    return jnp.argmax(_scores(logits), -1).astype(index_dtype())


def _draw_rule(
    logits: Shaped,
    key: Shaped,
    generator: str | None,
    temperature: Shaped,
    top_k: int | None,
    top_p: Shaped | None,
    min_p: Shaped | None,
) -> Spec:
    result = _rule(logits)
    options = {"temperature": temperature, "top_p": top_p, "min_p": min_p}
    given = {name: x for name, x in options.items() if x is not None}
    check_real(**given)
    check_broadcasts_to(result.shape, **given)
    return result


def _exact(logits: Shaped, generator: str | None, top_k: int | None, **_: object) -> object:
    return unless_indexed(generator, logits.shape) or logits.shape[-1:] * bool(top_k)


@op_with(name="sample", id="sample", rule=_draw_rule, axes=Sized(exact=_exact))
def _draw(
    logits: Exact,
    key: Exact,
    generator: str | None,
    temperature: Exact,
    top_k: int | None,
    top_p: Exact | None,
    min_p: Exact | None,
) -> Array:
    _draw_rule(logits, key, generator, temperature, top_k, top_p, min_p)
    shape, scores, candidates = true_shape(logits), lax.stop_gradient(_scores(logits)), None

    def by_row(name: str, option: Array) -> Array:
        ok = with_tail(jnp.asarray(_is_allowed(name, option)), True, shape=true_shape(option))
        require(ok, f"{_demand(name)}.", error=ArgumentError)
        return lax.stop_gradient(option).astype(scores.dtype)[..., None]

    if top_k and not (is_static(shape[-1]) and top_k >= shape[-1]):
        scores, candidates = inspect.unwrap(ordering.top_k)(scores, top_k)
        shape = (*shape[:-1], top_k)
    heat, best = by_row("temperature", temperature), scores.max(-1, keepdims=True)
    scores = jnp.where(scores == best, 0, (scores - best) / heat)  # the best may be inf
    weights = jnp.exp(scores).astype(np.float32)
    if top_p is not None:
        scores = jnp.where(weights >= _least_kept(weights, by_row("top_p", top_p)), scores, -np.inf)
    if min_p is not None:
        scores = jnp.where(weights >= by_row("min_p", min_p), scores, -np.inf)
    key = jax.random.wrap_key_data(key, impl=generator)
    # The largest of the scores plus Gumbel noise is a draw from their softmax.
    noise = by_true_position(functools.partial(jax.random.gumbel, key, dtype=np.float32), shape)
    chosen = jnp.argmax(scores + jnp.where(heat > 0, noise, 0), -1, keepdims=True)
    if candidates is not None:
        chosen = jnp.take_along_axis(candidates, chosen, -1, mode="promise_in_bounds")
    return chosen[..., 0].astype(index_dtype())


@lowering(lambda weights, top_p: True, any_arrays=True)
def _bit_by_bit(weights: Array, top_p: Array) -> Array:
    """XLA sorts a vocabulary slowly on a CPU."""
    may_drop = (1 - top_p) * weights.sum(-1, keepdims=True)

    def refine(number: Array, bits: Array) -> Array:
        trial = bits | (2**29 >> number).astype(np.int32)  # weights are at most 1
        dropped = jnp.where(weights < trial.view(np.float32), weights, 0).sum(-1, keepdims=True)
        return jnp.where(dropped <= may_drop, trial, bits)

    bits = lax.fori_loop(0, 30, refine, jnp.zeros(may_drop.shape, np.int32))
    return jnp.minimum(bits.view(np.float32), 1)


@_bit_by_bit
def _least_kept(weights: Array, top_p: Array) -> Array:
    """Returns the threshold of top-p: the least weight that cannot be dropped."""
    rising = jnp.sort(weights)
    totals = jnp.cumsum(rising, -1)
    return jnp.where(totals > (1 - top_p) * totals[..., -1:], rising, 1).min(-1, keepdims=True)
