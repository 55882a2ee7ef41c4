"""A primitive that the table lacks, as an op of its own that binds it again at the real sizes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from maxjax._dispatch.define import call_op
from maxjax._kit.constraints import Constraint
from maxjax._kit.op import Op, Spec, variant
from maxjax._kit.padding import bucket_shape
from maxjax._kit.roles import Exacts, Sizes
from maxjax._kit.stand_ins import StandIns
from maxjax._kit.traits import Parallel
from maxjax._types.dim import Length, evaluate, names_in
from maxjax.ops._jaxpr.equations import OWN_DERIVATIVES, AnyJaxpr, Equation, called_by, opened
from maxjax.ops._jaxpr.sizes import TYPICAL, TraceSizes, at, is_symbolic
from maxjax.ops._jaxpr.terms import Unsupported, View, call_for_several
from maxjax.ops._shared.freezing import is_users_file

_JAXPRS = core.Jaxpr, core.ClosedJaxpr
_SizeOf = Callable[[object], Length]


def is_key(aval: object) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)


def stored_type(aval: object) -> jax.ShapeDtypeStruct:
    """Returns the type of the array that stands for a value. A random key travels as its data."""
    if type(aval) is not jax.core.ShapedArray:
        raise Unsupported(f"it has a value of the type {aval}")
    array = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    return jax.eval_shape(jax.random.key_data, array) if is_key(aval) else array


def users_line(equation: core.JaxprEqn) -> str:
    frames = getattr(equation.source_info.traceback, "frames", ())
    lines = (f"{x.file_name}:{x.line_num}" for x in frames if is_users_file(x.file_name))
    return next(lines, "an unknown line")


def _within(equation: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    yield equation
    for part in jax.tree.leaves(equation.params):
        for inner in opened(part)[0].eqns if isinstance(part, _JAXPRS) else ():
            yield from _within(inner)


def holds_rules(equation: core.JaxprEqn) -> bool:
    return any(x.primitive.name in OWN_DERIVATIVES for x in _within(equation))


@dataclass(frozen=True)
class Box:
    """An equation, and the names that its symbolic sizes depend on."""

    equation: core.JaxprEqn = field(compare=False)
    identity: int
    names: tuple[str, ...]
    stand_ins: StandIns = field(compare=False)
    x64: bool

    def run(self, operands: Sequence[Array], sizes: Sequence[Length]) -> list[Array]:
        values = dict(zip(self.names, sizes, strict=True))
        arrays = [
            jax.random.wrap_key_data(x, dtype=own.dtype) if is_key(own := atom.aval) else x  # type: ignore[attr-defined]
            for x, atom in zip(operands, self.equation.invars, strict=True)
        ]
        with jax.enable_x64(self.x64):
            results = _bind(
                self.equation, arrays, lambda size: evaluate(self.stand_ins.to_dim(size), values)
            )
            return [jax.random.key_data(x) if is_key(x) else x for x in results]

    def __str__(self) -> str:
        return str(self.equation.primitive.name)


def _bind(equation: core.JaxprEqn, operands: Sequence[Array], size_of: _SizeOf) -> list[Array]:
    if inner := called_by(equation):
        return _evaluate(inner, operands, size_of)
    parameters = {name: _sized(x, size_of) for name, x in equation.params.items()}
    if equation.primitive.name == "dim_as_value":
        return [jnp.asarray(parameters["dim"], stored_type(equation.outvars[0].aval).dtype)]
    results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(parameters))
    return list(results) if equation.primitive.multiple_results else [results]


def _evaluate(jaxpr: AnyJaxpr, operands: Sequence[Array], size_of: _SizeOf) -> list[Array]:
    plain, constants = opened(jaxpr)
    values = dict(zip([*plain.constvars, *plain.invars], [*constants, *operands], strict=True))

    def read(x: core.Var | core.Literal) -> Array:
        return cast(Array, x.val if isinstance(x, core.Literal) else values[x])

    for equation in plain.eqns:
        results = _bind(equation, list(map(read, equation.invars)), size_of)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, plain.outvars))


def _sized(parameter: object, size_of: _SizeOf) -> object:
    """Gives the symbolic sizes in a parameter their values."""
    if is_symbolic(parameter):
        return size_of(parameter)
    if isinstance(parameter, tuple):
        parts = [_sized(part, size_of) for part in parameter]
        return getattr(parameter, "_make", type(parameter))(parts)
    if not (isinstance(parameter, _JAXPRS) and "dim__" in str(parameter)):
        return parameter
    types = [x.aval for x in opened(parameter)[0].invars]
    types = [x.update(shape=_sized(x.shape, size_of)) for x in types]  # type: ignore[attr-defined]
    closed = jax.make_jaxpr(lambda *arrays: _evaluate(parameter, arrays, size_of))(*types)
    return closed if isinstance(parameter, core.ClosedJaxpr) else closed.jaxpr


def boxed(
    equation: Equation, operands: Sequence[View], sizes: TraceSizes, parallel: Sequence[str]
) -> list[View]:
    source = equation.source
    text = str([source.params, *(x.aval for x in (*source.invars, *source.outvars))])
    names = tuple(str(dim) for name, dim in sizes.stand_ins.items() if name in text)
    box = Box(source, id(source), names, sizes.stand_ins, jax.enable_x64.value)
    padded = set(parallel) & set(names_in(size for x in operands for size in x.shape))
    exact = [name for name in names if name not in padded]
    shapes, dtypes = (tuple(x[part] for x in equation.results) for part in (0, 1))

    def record(*tensors: object) -> list[object]:
        _try_out(box, operands, sizes.conditions)
        op = variant(_BOX, 0, False, f"from_jax's {box}")
        return cast(list[object], call_op(op, tensors, names, exact, shapes, dtypes, box))

    return call_for_several(record, equation.results, *operands)


def _try_out(box: Box, operands: Sequence[View], conditions: Iterable[Constraint]) -> None:
    """Refuses a primitive that keeps sizes where `_sized` cannot find them, such as Pallas's."""
    if not box.names:
        return
    limits = [int(x.right) for x in conditions if x.relation == "<=" and not names_in([x.right])]
    for each in (TYPICAL, 1024, *limits):
        shapes = (tuple(at(size, each) for size in x.shape) for x in operands)
        types = list(map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in operands)))
        try:
            sizes = [each] * len(box.names)
            jaxpr = jax.make_jaxpr(lambda *arrays: box.run(arrays, sizes))(*types)  # noqa: B023
        except Exception:  # each primitive fails in its own way
            continue
        if "dim__" not in str(jaxpr):
            return
    raise Unsupported(f"{box} at {users_line(box.equation)} cannot be given other sizes")


def _run(
    operands: Exacts, sizes: Sizes, exact: Sizes, shapes: object, dtypes: object, box: Box
) -> list[Array]:
    return box.run(operands, bucket_shape(sizes))


def _types(operands: object, sizes: object, exact: object, *results: object) -> list[Spec]:
    shapes, dtypes, _ = results
    return list(map(Spec, shapes, dtypes))  # type: ignore[call-overload]


def _remark(box: Box, **_: object) -> str:
    return f"from_jax has no op for JAX's {box}, at {users_line(box.equation)}: it stays a box."


_BOX = Op(_run, "from_jax", _types, Parallel(exact="exact"), remark=_remark)
