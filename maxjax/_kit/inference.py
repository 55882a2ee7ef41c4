"""Finds the types of a call's results without running it."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from maxjax._kit.body import explaining, run_body
from maxjax._kit.checks import collecting
from maxjax._kit.op import Op, Spec, Statics
from maxjax._kit.shapes import UndecidedSize, as_size, is_static, show
from maxjax._kit.signature import dims_in, map_sizes, signature_of
from maxjax._kit.stand_ins import StandIns, symbolic
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Dim, Length
from maxjax.errors import MaxjaxError, ShapeError, reword

_S = TypeVar("_S", bound=Shaped)

# JAX is told that named dims are this large, so that checks such as k <= n pass and sizes such
# as max(n - 2, 0) simplify. Every check runs again on the real sizes when the model does.
_LARGE = 2**20


@functools.lru_cache(maxsize=4096)
def infer(op: Op, statics: Statics, operands: tuple[Spec, ...], x64: bool) -> Spec | list[Spec]:
    dims = dims_in((statics, *(operand.shape for operand in operands)))
    with jax.enable_x64(x64), collecting(enabled=False):
        if op.rule is None or not (dims or op.spans_devices):
            return _trace(op, statics, operands, dims)
        with explaining(op, statics, operands):
            typed = signature_of(op.function).call(op.rule, statics, operands)
            return _each(typed, lambda spec: _checked(spec, as_size)._replace(device=spec.device))


def _each(result: _S | list[_S], convert: Callable[[_S], Spec]) -> Spec | list[Spec]:
    return list(map(convert, result)) if isinstance(result, list) else convert(result)


def _checked(result: Shaped, convert: Callable[[Length], Length]) -> Spec:
    shape = tuple(map(convert, result.shape))
    if any(is_static(size) and size < 0 for size in shape):
        raise ShapeError(f"a size cannot be negative, got shape {show(shape)}.")
    return Spec(shape, result.dtype)


@functools.cache
def _large(*names: str) -> Sequence[Length]:
    return symbolic(names, [f"{name} >= {_LARGE}" for name in names])


def _trace(
    op: Op, statics: Statics, operands: tuple[Spec, ...], dims: list[Dim]
) -> Spec | list[Spec]:
    stand_ins = StandIns(dims)
    to_jax = dict(zip(dims, _large(*stand_ins), strict=True)).__getitem__

    def to_dim(size: Length) -> Length:
        return size if is_static(size) else as_size(stand_ins.to_dim(size))

    arrays = [jax.ShapeDtypeStruct(map_sizes(x.shape, to_jax), x.dtype) for x in operands]
    try:
        result = jax.eval_shape(lambda *xs: run_body(op, map_sizes(statics, to_jax), xs), *arrays)
        return _each(result, lambda array: _checked(array, to_dim))
    except (UndecidedSize, jax.errors.InconclusiveDimensionOperation) as error:
        cause = stand_ins.reworded(str(error).partition("\n")[0])
        raise ShapeError(f"the result depends on the value of a named dim: {cause}") from None
    except MaxjaxError as error:
        reword(error, stand_ins.reworded)
        raise
