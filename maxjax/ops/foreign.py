"""`from_jax`: any JAX function as an op."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._dispatch import host, mode
from maxjax._dispatch.define import call_op
from maxjax._dispatch.handles import Handle, described, shape_of, unwrapped
from maxjax._ir.origins import callers_line
from maxjax._kit.body import as_list
from maxjax._kit.inference import infer
from maxjax._kit.op import Op, Spec
from maxjax._kit.roles import Exacts
from maxjax._kit.signature import MapsSizes, dims_in, map_sizes
from maxjax._kit.traits import Parallel
from maxjax._types.arrays import Shaped
from maxjax._types.defaults import setting
from maxjax._types.dim import Dim, Length, SymbolicDim, evaluate, names_in
from maxjax.errors import DTypeError, MaxjaxError, UsageError, blame
from maxjax.ops._jaxpr.guessing import guess_types, types_at
from maxjax.ops._jaxpr.opening import record_as_ops
from maxjax.ops._jaxpr.terms import Unsupported
from maxjax.ops._jaxpr.tracing import Trace, trace
from maxjax.ops._shared.freezing import Frozen, as_key, freeze

_Function = Callable[..., Any]
_Names = str | Dim | Iterable[str | Dim]


@overload
def from_jax(fn: _Function, *, parallel: _Names = ()) -> _Function: ...
@overload
def from_jax(*, parallel: _Names = ()) -> Callable[[_Function], _Function]: ...
def from_jax(fn: _Function | None = None, *, parallel: _Names = ()) -> _Function:
    """Makes an op of a JAX function, so that it runs on tensors, lazily and in graphs.

    The op takes and returns any pytrees. The tensors and arrays among its arguments reach `fn` as
    JAX arrays. All else, Python numbers too, is static, and a new value compiles again. `fn` may
    itself be a pytree, as Flax's and Equinox's layers are, and then its arrays are read at each
    call. As under `jax.jit`, it must be pure. 64-bit types are on within it only if an argument
    has one, or the user's setting is on.

    A graph records the primitives of `fn` as ops, so its model is padded, tuned and saved like any
    other. It keeps what `fn` closes over as it was at the call. Those values are static too, so
    pass an array that often changes as an argument.

    Args:
        parallel: The names of the dims whose rows do not affect each other. A compiled model may
            then pad them with any values, even for a primitive that has no op, as `solve` has none.

    Example:
        >>> @F.from_jax(parallel="batch")
        ... def solve(a, b):
        ...     return jnp.linalg.solve(a, b[..., None])[..., 0]
        >>> solve(Tensor([[[2, 0], [0, 4]]]), Tensor([[2, 2]])).tolist()
        [[1.0, 0.5]]
    """
    names = [parallel] if isinstance(parallel, str | Dim) else parallel
    try:
        checked = tuple(sorted(SymbolicDim(name).name for name in names))
    except TypeError:
        problem = f"parallel must hold the names of dims, such as 'batch', got {parallel!r}."
        raise blame(UsageError(problem), "from_jax") from None
    if fn is None:
        return functools.partial(from_jax, parallel=checked)
    if not callable(fn):
        raise blame(UsageError(f"fn must be a function, got {type(fn).__name__}."), "from_jax")
    return _Wrapped(fn, checked)


class _Wrapped:
    """A class, so that a module that holds one can be compared, copied and pickled."""

    def __init__(self, fn: _Function, parallel: tuple[str, ...]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._parallel, self.__name__ = fn, parallel, _name_of(fn)

    def __get__(self, instance: object, owner: type) -> _Function:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: object, **kwargs: object) -> object:
        leaves, form = jax.tree.flatten((self._fn, args, kwargs), lambda x: isinstance(x, Handle))
        operands: list[object] = []
        statics = tuple(_set_aside(leaf, operands) for leaf in map(unwrapped, leaves))
        types = tuple((shape_of(x), described(x).dtype) for x in operands)
        name = _name_of(self._fn)
        call = _call(
            name, _Form(as_key(form), form), statics, self._parallel, jax.enable_x64.value, types
        )
        recorder, remark, results = mode.current_recorder(), "", None
        if recorder is not None and recorder.root.makes_a_model:
            try:
                results = call.record_as_ops(operands)
            except Unsupported as reason:
                remark = f"from_jax keeps {name}, at {callers_line()}, as one box: {reason}."
        if results is None:
            *results, _ = call_op(FOREIGN, operands, call, remark)
        return jax.tree.unflatten(call.result_form[0], results)


def _name_of(fn: _Function) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


@dataclass(frozen=True)
class _Operand:
    """Stands where an array was. A random key travels as its data."""

    generator: str | None = None


@dataclass(frozen=True)
class _Form:
    """The pytree structure of the function and its arguments, which may not be hashable."""

    key: Hashable
    tree: jax.tree_util.PyTreeDef = dataclasses.field(compare=False)


def _set_aside(leaf: Any, operands: list[object]) -> Hashable:
    if isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        operands.append(jax.random.key_data(leaf))
        return _Operand(str(jax.random.key_impl(leaf)))
    if isinstance(leaf, type) or not (isinstance(leaf, Handle) or host.is_host_array(leaf)):
        return leaf if isinstance(leaf, Dim) else freeze(leaf)
    operands.append(leaf if isinstance(leaf, Handle | Array) else host.as_numpy(leaf))
    return _Operand()


@dataclass(frozen=True, eq=False)
class JaxCall:
    """A call of a JAX function, but for its arrays.

    Attributes:
        result_form: Holds the pytree structure of the result, once the call has been traced.
        traces: Holds its trace at symbolic sizes, once a graph has needed it.
    """

    name: str
    form: _Form
    leaves: tuple[Hashable, ...]
    parallel: tuple[str, ...]
    x64: bool
    result_form: list[Any] = dataclasses.field(default_factory=list)
    traces: list[Trace] = dataclasses.field(default_factory=list)

    def run(self, sizes: Mapping[str, Length], operands: Sequence[Array]) -> list[Array]:
        return _apply(operands, map_sizes(self, lambda dim: evaluate(dim, sizes)))[:-1]

    def record_as_ops(self, operands: Sequence[object]) -> list[Handle]:
        types = [Spec(shape_of(x), described(x).dtype) for x in operands]
        names = names_in(dims_in((self, *(x.shape for x in types))))
        with jax.enable_x64(_needs_x64(self, types)):
            self.traces[:] = self.traces or [trace(self.run, names, types)]
            return record_as_ops(self.name, self.run, self.traces[0], operands, self.parallel)

    def map_sizes(self, convert: MapsSizes) -> JaxCall:
        leaves = convert(self.leaves)
        return self if leaves == self.leaves else dataclasses.replace(self, leaves=leaves)

    def __str__(self) -> str:
        return self.name


@functools.lru_cache(maxsize=1024)
def _call(
    name: str,
    form: _Form,
    leaves: tuple[Hashable, ...],
    parallel: tuple[str, ...],
    x64: bool,
    types: object,
) -> JaxCall:
    """Returns the one object for a call.

    Equal calls are one object, so that they compile once and know their result's form.
    """
    return JaxCall(name, form, leaves, parallel, x64)


def _needs_x64(fn: JaxCall, operands: Sequence[Shaped]) -> bool:
    """Tensors run with 64-bit types on, where `jnp.ones(n)` would make float32 code float64."""
    return fn.x64 or any(x.dtype.itemsize == (16 if x.dtype.kind == "c" else 8) for x in operands)


def _apply(operands: Exacts, fn: JaxCall, remark: str = "") -> list[Array]:
    arrays = iter(operands)

    def leaf(static: Hashable) -> object:
        if isinstance(static, Frozen):
            return _thawed(static)
        if not isinstance(static, _Operand):
            return static
        x = next(arrays)
        return jax.random.wrap_key_data(x, impl=static.generator) if static.generator else x

    with jax.enable_x64(_needs_x64(fn, operands)), setting(mode.current, None):
        function, args, kwargs = jax.tree.unflatten(fn.form.tree, map(leaf, fn.leaves))
        results, form = jax.tree.flatten(function(*args, **kwargs), lambda x: isinstance(x, Handle))
        fn.result_form[:] = [form]
        return [*map(_as_result, results), jnp.zeros(0, bool)]  # so that there is always one


def _thawed(frozen: Frozen) -> object:
    if changed := frozen.changed_names():
        raise UsageError(
            f"fn reads a value that has changed since the call, through {', '.join(changed)}.\n"
            "What a class, a Python module or jax.jit holds cannot be copied: pass it to fn as "
            "an argument."
        )
    return frozen.value()


def _as_result(x: Any) -> Array:
    if not (isinstance(x, int | float | complex) or hasattr(x, "dtype")):
        raise DTypeError(f"fn must return arrays and numbers, got {type(x).__name__}.")
    x = jnp.asarray(x)
    return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x


def _mixed(operands: tuple[Shaped, ...], fn: JaxCall, remark: str) -> object:
    names = names_in(size for x in operands for size in x.shape)
    return *(Dim(name) for name in names if name not in fn.parallel), *dims_in(fn.leaves)


def _result_types(operands: list[Spec], fn: JaxCall, remark: str) -> list[Spec]:
    names = names_in(dims_in((fn, *(x.shape for x in operands))))
    if not names:  # a padded model is checking its true sizes
        return [*types_at(fn.run, {}, operands), _NOTHING]
    try:
        return as_list(infer(_TYPED_BY_JAX, (len(operands), fn, remark), tuple(operands), True))
    except MaxjaxError:
        if (types := guess_types(fn.run, names, operands)) is None:
            raise
        return [*types, _NOTHING]


_NOTHING = Spec((0,), np.dtype(bool))
_TYPED_BY_JAX = Op(_apply, "from_jax")
FOREIGN = Op(
    _apply, "from_jax", _result_types, Parallel(exact=_mixed), remark=lambda remark, **_: remark
)
