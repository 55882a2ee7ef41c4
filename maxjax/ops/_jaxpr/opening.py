"""Records a traced function in the current graph."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jax import Array

from maxjax._dispatch.define import call_op
from maxjax._dispatch.handles import Handle, described, device_of, shape_of
from maxjax._kit.constraints import Constraint
from maxjax._kit.op import Spec
from maxjax._types.defaults import chosen_device, setting
from maxjax._types.dim import Length
from maxjax.errors import MaxjaxError
from maxjax.ops._jaxpr.guessing import types_at
from maxjax.ops._jaxpr.originals import BEFORE_RULE, TRACED_FOR, Condition, Original
from maxjax.ops._jaxpr.reading import Reader, as_constant
from maxjax.ops._jaxpr.recording import Body
from maxjax.ops._jaxpr.sizes import LARGE, at
from maxjax.ops._jaxpr.terms import Term, Unsupported
from maxjax.ops._jaxpr.tracing import Function, Trace


@dataclass(frozen=True)
class _WithArrays:
    """The function with the operands that are known already, so that no node has to hold them."""

    function: Function
    names: tuple[str, ...]
    identities: tuple[int | None, ...]
    arrays: Sequence[Array | np.ndarray | None] = field(compare=False)

    def __call__(self, operands: Sequence[Array], sizes: Sequence[Length]) -> list[Array]:
        others = iter(operands)
        arrays = [next(others) if x is None else jax.numpy.asarray(x) for x in self.arrays]
        return self.function(dict(zip(self.names, sizes, strict=True)), arrays)


def record_as_ops(
    name: str, function: Function, trace: Trace, operands: Sequence[object], parallel: Sequence[str]
) -> list[Handle]:
    """Returns the function's results, or raises `Unsupported`."""
    names = tuple(map(str, trace.sizes.stand_ins.values()))
    arrays = [x.copy() if isinstance(x, np.ndarray) else _known(x) for x in operands]
    tensors = [x for x, array in zip(operands, arrays, strict=True) if array is None]
    identities = tuple(None if x is None else id(x) for x in arrays)
    original = Original(name, _WithArrays(function, names, identities, arrays))
    reader = Reader(trace.sizes, parallel, lambda x: call_op(BEFORE_RULE, x, original))
    inputs = [Term("input", described(x).shape, described(x).dtype) for x in tensors]
    devices = set(map(device_of, tensors))
    if len(devices) > 1:
        raise Unsupported("its operands are on several devices")
    try:
        terms = iter(inputs)
        views = [next(terms).whole if x is None else as_constant(x) for x in arrays]
        body = Body(inputs, reader.inline(trace.jaxpr, views))
        conditions = trace.sizes.tightest()
        if not all(x.holds(dict.fromkeys(names, LARGE)) for x in conditions):
            _check_large_types(function, names, body, operands)
        with setting(chosen_device, next(iter(devices), chosen_device.get())):
            results = body.record(*tensors)
            if not (results and (conditions or reader.has_rules)):
                return results
            spelled = tuple(map(_spelled, conditions))
            return call_op(TRACED_FOR, results, tensors, spelled, names, reader.has_rules, original)
    except MaxjaxError as error:
        raise Unsupported(str(error).partition("\n")[0].rstrip(".")) from error


def _known(x: object) -> Array | None:
    return x if isinstance(x, Array) and not isinstance(x, jax.core.Tracer) else None


def _spelled(condition: Constraint) -> Condition:
    return *condition, condition.spelled()


def _check_large_types(
    function: Function, names: Sequence[str], body: Body, operands: Sequence[object]
) -> None:
    """A graph has one type for each result, and as for any op it is the one at large sizes."""
    traced = [Spec(tuple(at(size, LARGE) for size in x.shape), x.dtype) for x in body.results]
    found, types = traced, [Spec(shape_of(x), described(x).dtype) for x in operands]
    with contextlib.suppress(Exception):  # it may well refuse such sizes
        found = types_at(function, dict.fromkeys(names, LARGE), types)
    if found != traced:
        raise Unsupported("the types of its results depend on a test of its sizes")
