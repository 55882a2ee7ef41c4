"""Calls a kernel from a traced program, and the op's own body wherever the kernel cannot serve.

That is under differentiation and `vmap`, on other platforms, on the user's meshes and in exports.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from maxjax._ir.rules import Site
from maxjax._kit.padding import bucket_shape, is_padded, true_size
from maxjax._kit.ranks import RANKS
from maxjax._kit.shapes import is_static
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax.ops._shared.closures import on_arrays
from maxjax.ops._shared.sliding import SlidingWindow
from maxjax.ops._tuned.native.codes import INSTRUCTION_SETS

_Function = Callable[..., Array]

# A kernel computes in float32, which these widen to without loss.
FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))


def kernels_for(site: Site) -> str | None:
    """Returns the instruction set whose kernels may take a node's place."""
    return site.target.kernels if site.node.device.is_cpu() else None


def call_handler(
    name: str,
    kernels: str,
    shape: Sequence[Length],
    *operands: Array,
    **attributes: object,
) -> Array:
    """Calls a function of cpp/handlers.cc. It gives float32, but `append` updates an operand."""
    is_in_place = name == "append"
    result = jax.ShapeDtypeStruct(tuple(shape), operands[0].dtype if is_in_place else np.float32)
    aliases = {0: 0} if is_in_place else {}
    call = jax.ffi.ffi_call(f"maxjax_{name}", result, input_output_aliases=aliases)
    typed = {
        key: np.array(x, np.int64) if isinstance(x, list | tuple) else x
        for key, x in attributes.items()
    }
    return call(*operands, set=INSTRUCTION_SETS.index(kernels), **typed)


def true_rows(leading: Sequence[int]) -> tuple[tuple[Length, Length], Array]:
    """Merges the axes before a kernel's last into two, and returns their sizes and true sizes.

    A kernel skips the padding of both. Only a third padded axis is computed whole.
    """
    cut = max((axis for axis, size in enumerate(leading) if is_padded(size)), default=0)
    parts = leading[:cut], leading[cut:]
    sizes = [math.prod(bucket_shape(part)) for part in parts]
    counts = [
        true_size(part[0]) * math.prod(bucket_shape(part[1:])) if part else 1 for part in parts
    ]
    return (sizes[0], sizes[1]), as_counts(*counts)


def true_images(pixels: Sequence[int], windows: Sequence[SlidingWindow]) -> Array:
    """Returns the true batch, height and width of some images, and those two for their windows."""
    batch, *image = pixels[0], *[1] * (3 - len(pixels)), *pixels[1:]
    places = (window.count(size) for window, size in zip(windows, image, strict=True))
    return as_counts(*map(true_size, (batch, *image, *places)))


def with_tails(x: Array, fill: float, axes: Sequence[int], counts: Array) -> Array:
    """Masks the images that a kernel would read in part, for a body. `counts` is `true_images`."""
    for axis, count in zip(reversed(axes), (counts[2], counts[1]), strict=False):
        x = jnp.where(jax.lax.broadcasted_iota(count.dtype, x.shape, axis) < count, x, fill)
    return x


def as_counts(*counts: int | Array) -> Array:
    return jnp.stack([jnp.asarray(count, jnp.int32) for count in counts])


def run_kernel(kernel: _Function, body: _Function, result: Shaped, *operands: Array) -> Array:
    """Both functions take the operands, and give an array of the type `result`."""
    is_static_size = all(is_static(x.size) for x in operands)
    meshes = (jax.typeof(x).sharding.mesh.axis_names for x in operands)
    if not (is_static_size and all(names in ((), (RANKS,)) for names in meshes)):
        return body(*operands)
    result_type = tuple(map(int, result.shape)), result.dtype
    return _native.bind(*operands, kernel=kernel, body=_as_in_an_op(body), result=result_type)


def run_on_tree(kernel: _Function, body: _Function, result: Shaped, *arguments: object) -> Array:
    """As `run_kernel`, for arguments that are pytrees of arrays and plain values."""
    (on_cpu, arrays), (plain, _) = (on_arrays(function, *arguments) for function in (kernel, body))
    return run_kernel(on_cpu, plain, result, *arrays)


def _as_in_an_op(body: _Function) -> _Function:
    """JAX's rules call the body later, when the settings of `run_body` no longer hold."""

    def call(*operands: Array) -> Array:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return body(*operands)

    return call


def _result_type(
    first: ShapedArray, *_: object, result: tuple[object, object], **__: object
) -> ShapedArray:
    shape, dtype = result
    sharding = first.sharding.update(spec=jax.P())
    return first.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def _lower(
    is_cpu: bool,
    context: mlir.LoweringRuleContext,
    *operands: object,
    kernel: _Function,
    body: _Function,
    result: object,
) -> Sequence[mlir.ir.Value]:
    module = context.module_context
    # Another process could not run an export, and XLA cannot split a kernel over devices.
    is_split = getattr(module.axis_context, "num_devices", 1) > 1
    can_run = is_cpu and not (module.lowering_parameters.for_export or is_split)
    return mlir.lower_fun(kernel if can_run else body, multiple_results=False)(context, *operands)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, body: _Function, **_: object
) -> tuple[Array, Array]:
    """Only some operands move. A zero tangent for the weights would cost a second product."""
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def of_moving(*arrays: Array) -> Array:
        given = dict(zip(moving, arrays, strict=True))
        return body(*(given.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _transpose(
    cotangent: Array, *operands: Array, body: _Function, **_: object
) -> list[Array | None]:
    """Serves `jax.linear_transpose`, and the solvers that call it on a model."""
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def of_linear(given: dict[int, Array]) -> Array:
        return body(*(given.get(i, x) for i, x in enumerate(operands)))

    (results,) = jax.linear_transpose(of_linear, linear)(ad.instantiate_zeros(cotangent))
    return [results.get(i) for i in range(len(operands))]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, body: _Function, **_: object
) -> tuple[Array, int]:
    return jax.vmap(body, tuple(axes))(*operands), 0


_native = Primitive("maxjax_kernel")
_native.def_impl(lambda *operands, body, **_: body(*operands))
_native.def_abstract_eval(_result_type)
mlir.register_lowering(_native, functools.partial(_lower, False))
mlir.register_lowering(_native, functools.partial(_lower, True), platform="cpu")
ad.primitive_jvps[_native] = _jvp
ad.primitive_transposes[_native] = _transpose
batching.primitive_batchers[_native] = _batch
