"""cuDNN's attention, as primitives that take every transform.

JAX's binding has no forward mode, no second derivative and only part of `vmap`, so it is called
only while a program is lowered, after the transforms. cuDNN gives the result and the first
reverse derivative. The plain definition gives all else.

Each primitive takes arrays whose first axis is the batch. Last come the masks, if any.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from maxjax._kit.shapes import is_static
from maxjax._types.arrays import Shaped
from maxjax._types.device import accelerator_architecture_name, accelerator_count, stand_ins
from maxjax.ops._shared.masks import causal, split
from maxjax.ops._tuned._lowering import lowering
from maxjax.ops._tuned.attention import Scale

_LONGEST_GRID = 2**16 - 1  # the batch and the heads are axes of a CUDA grid
_WIDEST_GRADIENT = 128  # the head size up to which every card has a backward kernel
_LARGEST_BIAS = 2**25  # elements: cuDNN takes a mask only as a bias for each query and key
_FAR_BELOW = {"bfloat16": -(2.0**41), "float16": -(2.0**15)}  # as JAX hides a key from cuDNN


class Attention(NamedTuple):
    """A call but for its arrays. `plain` takes query, key, value, masks and the options."""

    plain: Callable[..., Array]
    is_causal: bool
    scale: Scale
    # JAX's binding needs the program's devices, which JAX keeps only if it finds that binding in
    # the program. It searches a primitive's parameters too, so they hold one traced call.
    traced: Jaxpr | None = None

    def with_xla(self, query: Array, key: Array, value: Array, *masks: Array) -> Array:
        return self.plain(query, key, value, masks, self.is_causal, self.scale)

    def with_cudnn(self, query: Array, key: Array, value: Array, *masks: Array) -> Array:
        attend = functools.partial(
            jax.nn.dot_product_attention,
            is_causal=self.is_causal,
            scale=self.scale,
            implementation="cudnn",
        )
        keep, bias = split(masks, jnp.dtype("float32"))
        if keep is None:
            return attend(query, key, value)
        lengths = query.shape[1], key.shape[1]
        if not _are_even(query, key):
            return self.with_even_lengths(query, key, value, *masks)
        keep = jnp.broadcast_to(keep, (*keep.shape[:2], *lengths))
        if self.is_causal:
            keep &= causal(*lengths)
        # cuDNN hides by adding, which a NaN in an unused part of a cache would survive.
        key = jnp.where(keep.any((1, 2))[..., None, None], key, 0)
        sees_nothing = ~keep.any(-1, keepdims=True)  # the caller replaces those rows
        if bias is None:
            return attend(query, key, value, mask=keep | sees_nothing)
        # It takes a bias in 16 bits, so each row's largest, which matters most, is made 0.
        bias = jnp.where(keep, bias, -jnp.inf)
        bias = jnp.where(sees_nothing, 0, bias - bias.max(-1, keepdims=True))
        bias = jnp.maximum(bias, _FAR_BELOW[query.dtype.name])
        return attend(query, key, value, bias.astype(query.dtype))

    def with_even_lengths(self, query: Array, key: Array, value: Array, *masks: Array) -> Array:
        """Pads the operands, as cuDNN needs for a mask and JAX's binding for a gradient."""
        length, key_length = query.shape[1], key.shape[1]
        padded = [_evened(mask, [i for i in (2, 3) if mask.shape[i] > 1]) for mask in masks]
        if _needs_hiding(self, query, key):
            padded.append(jnp.arange(key_length + 1)[None, None, None] < key_length)
        operands = (_evened(x, [1]) for x in (query, key, value))
        return self.with_cudnn(*operands, *padded)[:, :length]


def _are_even(query: Shaped, key: Shaped) -> bool:
    return query.shape[1] % 2 == key.shape[1] % 2 == 0


def _evened(x: Array, axes: Sequence[int]) -> Array:
    return jnp.pad(x, [(0, size % 2 if i in axes else 0) for i, size in enumerate(x.shape)])


def _needs_hiding(call: Attention, query: Shaped, key: Shaped) -> bool:
    """Whether a true query would see the key that makes their number even."""
    return key.shape[1] % 2 == 1 and not (call.is_causal and query.shape[1] <= key.shape[1])


def _suits(call: Attention, *operands: Array) -> bool:
    query, key, value, *masks = operands
    if stand_ins.get():
        return False  # XLA compiles a call of it only on a real card, so not in a dry run
    if not accelerator_count() or int(accelerator_architecture_name().removeprefix("sm_")) < 80:
        return False  # it takes Ampere or later
    if query.dtype.name not in _FAR_BELOW or key.shape != value.shape:
        return False
    if not all(is_static(size) for x in operands for size in x.shape) or not call.scale > 0:
        return False
    if key.shape[1] == 1 or (masks and query.shape[1] == 1):
        return False  # a step of decoding would copy its cache
    meshes = [jax.typeof(x).sharding.mesh for x in operands]
    meshes.append(jax.sharding.get_abstract_mesh())
    return not any(m.explicit_axes or (m.auto_axes and m.manual_axes) for m in meshes)


@lowering(_suits, platform=None, any_arrays=True)
def by_cudnn(call: Attention, *operands: Array) -> Array:
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    try:
        traced = jax.make_jaxpr(call.with_cudnn)(*types).jaxpr
    # It is not installed, which some plugins report as a SystemError, or declines the head size.
    except (RuntimeError, SystemError, ValueError):
        return call.with_xla(*operands)
    # Under `shard_map`, JAX's own primitives would make their operands vary alike.
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    axes = frozenset().union(*varying)
    alike = [
        lax.pcast(x, tuple(axes - own), to="varying") if axes - own else x
        for x, own in zip(operands, varying, strict=True)
    ]
    return _result_p.bind(*alike, call=call._replace(traced=traced))[0]


def _result(attend: Callable[..., Array], *operands: Array) -> list[Array]:
    return [attend(*operands)]


def _tangent(attend: Callable[..., Array], *operands: Array) -> list[Array]:
    """Takes query, key and value, their tangents, and the masks."""
    return [jax.jvp(lambda *xs: attend(*xs, *operands[6:]), operands[:3], operands[3:6])[1]]


def _gradients(attend: Callable[..., Array], *operands: Array) -> list[Array]:
    """Takes query, key and value, the result's cotangent, and the masks."""
    _, pull_back = jax.vjp(lambda *xs: attend(*xs, *operands[4:]), *operands[:3])
    return list(pull_back(operands[3]))


def _define(
    compute: Callable[..., list[Array]],
    *,
    first_mask: int,
    results: int,
    kernel: Callable[..., Callable[..., Array] | None],
) -> Primitive:
    """Returns a primitive whose results have the types of its first operands.

    `kernel` takes the call and the types of query, key and masks. It returns cuDNN's way, or None.
    """
    primitive = Primitive(f"attention{compute.__name__}")
    primitive.multiple_results = True

    def plain(*operands: Array, call: Attention) -> list[Array]:
        return compute(call.with_xla, *operands)

    def lower_for_cuda(
        context: mlir.LoweringRuleContext, *values: mlir.ir.Value, call: Attention
    ) -> Sequence[mlir.ir.Value]:
        query, key, *_ = context.avals_in
        assert isinstance(query, ShapedArray) and isinstance(key, ShapedArray)
        masks = context.avals_in[first_mask:]
        attend = _can_launch(context.module_context, query) and kernel(call, query, key, *masks)
        function = functools.partial(compute, attend or call.with_xla)
        return mlir.lower_fun(function, multiple_results=True)(context, *values)

    primitive.def_impl(plain)
    primitive.def_abstract_eval(lambda *types, call: types[:results])
    mlir.register_lowering(primitive, mlir.lower_fun(plain, multiple_results=True))
    mlir.register_lowering(primitive, lower_for_cuda, platform="cuda")
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive, first_mask)
    ad.primitive_jvps[primitive] = functools.partial(_plain_jvp, compute)
    return primitive


def _forward_kernel(
    call: Attention, query: ShapedArray, key: ShapedArray, *masks: ShapedArray
) -> Callable[..., Array] | None:
    return call.with_cudnn if not masks or _has_small_bias(query, key, *masks) else None


def _backward_kernel(
    call: Attention, query: ShapedArray, key: ShapedArray, *masks: ShapedArray
) -> Callable[..., Array] | None:
    has_bias = masks or _needs_hiding(call, query, key)
    if query.shape[3] > _WIDEST_GRADIENT or (has_bias and not _has_small_bias(query, key, *masks)):
        return None
    return call.with_even_lengths


def _has_small_bias(query: ShapedArray, key: ShapedArray, *masks: ShapedArray) -> bool:
    squares = math.prod(jnp.broadcast_shapes(*(mask.shape[:2] for mask in masks)))
    return squares * query.shape[1] * key.shape[1] <= _LARGEST_BIAS


def _can_launch(module: mlir.ModuleContext, query: ShapedArray) -> bool:
    """Decides what only the whole program shows."""
    batch, _, heads, _ = query.shape
    # JAX exports no call to cuDNN, and partitions one only if its operands are split alike.
    if module.lowering_parameters.for_export or getattr(module.axis_context, "num_devices", 1) > 1:
        return False
    return is_static(batch) and batch > 0 and max(batch, heads) <= _LONGEST_GRID


def _batch(
    primitive: Primitive,
    first_mask: int,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    call: Attention,
) -> tuple[list[Array], list[int]]:
    """Folds the mapped axis into the batch."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    stacks = [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    batch = stacks[0].shape[1]
    folded = [
        x[0]
        if position >= first_mask and x.shape[:2] == (1, 1)
        else lax.collapse(jnp.broadcast_to(x, (size, batch, *x.shape[2:])), 0, 2)
        for position, x in enumerate(stacks)
    ]
    results = primitive.bind(*folded, call=call)
    return [x.reshape(size, batch, *x.shape[1:]) for x in results], [0] * len(results)


def _plain_jvp(
    compute: Callable[..., list[Array]],
    operands: Sequence[Array],
    tangents: Sequence[Array | ad.Zero],
    *,
    call: Attention,
) -> tuple[list[Array], list[Array]]:
    moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def function(moved: dict[int, Array]) -> list[Array]:
        return compute(call.with_xla, *(moved.get(i, x) for i, x in enumerate(operands)))

    return jax.jvp(function, [{i: operands[i] for i in moving}], [moving])


def _result_jvp(
    operands: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, call: Attention
) -> tuple[list[Array], list[Array]]:
    if not all(isinstance(tangent, ad.Zero) for tangent in tangents[3:]):  # a bias is learned
        return _plain_jvp(_result, operands, tangents, call=call)
    linear = map(ad.instantiate_zeros, tangents[:3])
    tangent = _tangent_p.bind(*operands[:3], *linear, *operands[3:], call=call)
    return _result_p.bind(*operands, call=call), tangent


def _tangent_transpose(
    cotangents: Sequence[Array | ad.Zero], *operands: Array, call: Attention
) -> list[Array | None]:
    cotangent, masks = ad.instantiate_zeros(cotangents[0]), operands[6:]
    gradients = _gradients_p.bind(*operands[:3], cotangent, *masks, call=call)
    pairs = zip(gradients, operands[3:6], strict=True)
    wanted = [gradient if ad.is_undefined_primal(x) else None for gradient, x in pairs]
    return [None] * 3 + wanted + [None] * len(masks)


_result_p = _define(_result, first_mask=3, results=1, kernel=_forward_kernel)
_tangent_p = _define(_tangent, first_mask=6, results=1, kernel=lambda *_: None)
_gradients_p = _define(_gradients, first_mask=4, results=3, kernel=_backward_kernel)
ad.primitive_jvps[_result_p] = _result_jvp
ad.primitive_transposes[_tangent_p] = _tangent_transpose
