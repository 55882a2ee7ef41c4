"""Finds the types of a call's results without running it."""

import functools
import re
from collections.abc import Callable
from typing import TypeVar

import jax

from maxjax._kit.body import explaining, run_body
from maxjax._kit.checks import collecting
from maxjax._kit.op import Op, Spec, Statics
from maxjax._kit.shapes import UndecidedSize, as_size, is_static, show
from maxjax._kit.signature import dims_in, map_sizes, signature_of
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Dim, Length, parse_dim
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
def _stand_ins(count: int) -> dict[str, object]:
    """Returns JAX dims by name. The user's own names may not parse as JAX's."""
    names = [f"dim__{number}" for number in range(count)]
    constraints = [f"{name} >= {_LARGE}" for name in names]
    dims = jax.export.symbolic_shape(",".join(names), constraints=constraints) if names else ()
    return dict(zip(names, dims, strict=True))


def _trace(
    op: Op, statics: Statics, operands: tuple[Spec, ...], dims: list[Dim]
) -> Spec | list[Spec]:
    stand_ins = _stand_ins(len(dims))
    to_jax = dict(zip(dims, stand_ins.values(), strict=True)).__getitem__
    from_jax = dict(zip(stand_ins, dims, strict=True)).__getitem__

    def to_dim(size: Length) -> Length:
        return size if is_static(size) else as_size(parse_dim(str(size), from_jax))

    def in_users_names(text: str) -> str:
        return re.sub(r"dim__\d+", lambda match: str(from_jax(match[0])), text)

    arrays = [jax.ShapeDtypeStruct(map_sizes(x.shape, to_jax), x.dtype) for x in operands]
    try:
        result = jax.eval_shape(lambda *xs: run_body(op, map_sizes(statics, to_jax), xs), *arrays)
        return _each(result, lambda array: _checked(array, to_dim))
    except (UndecidedSize, jax.errors.InconclusiveDimensionOperation) as error:
        cause = in_users_names(str(error).partition("\n")[0])
        raise ShapeError(f"the result depends on the value of a named dim: {cause}") from None
    except MaxjaxError as error:
        reword(error, in_users_names)
        raise
