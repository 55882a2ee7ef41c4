"""A function or a module's method, recorded once and loaded as a model."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias

import jax

from maxjax._dispatch import mode
from maxjax._dispatch.dispatcher import gives_arrays
from maxjax._dispatch.handles import Handle, new_tensor, storage_of
from maxjax._graph.graph import Graph
from maxjax._graph.recorder import current_graph_recorder
from maxjax._types.device import DeviceLike
from maxjax._types.dim import parse_dim
from maxjax._types.tensor_type import TensorType, Type
from maxjax.engine import InferenceSession, Model
from maxjax.engine._buckets import BucketsLike
from maxjax.engine._forms import encode_form
from maxjax.engine._garbage import collector_paused
from maxjax.engine._model import interface_of, run_traced, set_forms
from maxjax.errors import UsageError
from maxjax.nn._tree import Branch, take_apart
from maxjax.tensor import Tensor

# A type, or any pytree of them.
Types: TypeAlias = Type | jax.ShapeDtypeStruct | Sequence["Types"] | Mapping[str, "Types"] | None


class CompiledModule:
    """What `Module.compile` and `maxjax.compile` return. Call it with the inputs, in order.

    It gives a `Tensor`, or a list if the function returned several; nested results keep their
    form. If an input is a `jax.Array`, so are the results. Under `jax.jit`, `jax.grad` or
    `jax.vmap` it is traced at the exact shapes, with its weights as constants.

    Attributes:
        model: The engine's `Model`, which holds the weights.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., object],
        types: Sequence[Types],
        buckets: BucketsLike = True,
    ) -> None:
        with collector_paused():
            self._hold(_model_of(name, forward, types, buckets))

    def _hold(self, model: Model, is_loaded: bool = False) -> None:
        self._is_loaded = is_loaded
        _, inputs, outputs, forms = interface_of(model)
        flat = jax.tree.structure((0,) * len(inputs)), jax.tree.structure([0] * len(outputs))
        nested, self._form = forms or flat
        self._inputs = None if nested == flat[0] else nested
        self.model: Model = model

    def __call__(self, *inputs: Any) -> Any:
        leaves = inputs if self._inputs is None else _leaves(self._inputs, inputs, self._is_loaded)
        is_traced = mode.current_trace() is not None
        buffers = run_traced(self.model, leaves) if is_traced else self.model.execute(*leaves)
        results = [new_tensor(storage_of(buffer)) for buffer in buffers]
        if gives_arrays(leaves):
            return jax.tree.unflatten(self._form, [tensor.__jax_array__() for tensor in results])
        return jax.tree.unflatten(self._form, results)

    def warm_up(self, /, **sizes: Iterable[SupportsIndex] | SupportsIndex) -> None:
        """Compiles ahead for some sizes of each named dim, as `Model.warm_up` does."""
        self.model.warm_up(**sizes)

    def explain(self) -> str:
        """Says which dims are padded, what keeps each other one exact, and what is compiled."""
        return self.model.explain()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program and its weights to one file, for `maxjax.load`. See `Model.save`."""
        self.model.save(path)

    def __repr__(self) -> str:
        return f"CompiledModule({self.model!r})"


def compile(
    fn: Callable[..., object], *input_types: Types, buckets: BucketsLike = True
) -> CompiledModule:
    """Records a function of tensors once, and returns a callable that runs it at any size.

    The tensors and arrays that it closes over become constants, with the values that they have now.

    Args:
        *input_types: For each argument a `TensorType`, a `BufferType` if the function stores into
            it, or a pytree of them. A named dim takes any size.
        buckets: The sizes that named dims are padded to, as for `InferenceSession.load`.

    Example:
        >>> import maxjax
        >>> shares = maxjax.compile(F.softmax, maxjax.TensorType(DType.float32, ["n"]))
        >>> shares(jnp.zeros(2)).tolist(), shares(jnp.zeros(4)).tolist()
        ([0.5, 0.5], [0.25, 0.25, 0.25, 0.25])
    """
    if not callable(fn):
        raise UsageError(f"compile needs a function and then its types, got {type(fn).__name__}.")
    return CompiledModule(getattr(fn, "__name__", type(fn).__name__), fn, input_types, buckets)


def load(
    path: str | os.PathLike[str],
    *,
    devices: Iterable[DeviceLike] | None = None,
    buckets: BucketsLike = True,
) -> CompiledModule:
    """Reads a saved model, as a callable that takes and gives what the one that was saved did.

    Args:
        devices: Where it runs, as for an `InferenceSession`.
        buckets: In place of those that it was saved with.
    """
    compiled = CompiledModule.__new__(CompiledModule)
    compiled._hold(InferenceSession(devices).load(path, buckets=buckets), is_loaded=True)
    return compiled


def _model_of(
    name: str, forward: Callable[..., object], types: Sequence[Types], buckets: BucketsLike
) -> Model:
    leaves, inputs = jax.tree.flatten(tuple(types), _is_tensor)
    with Graph(name, input_types=map(_as_type, leaves)) as graph:
        module = getattr(forward, "__self__", forward)
        if isinstance(module, Branch):  # so that a saved model has its weights by name
            names = {id(storage_of(x).value): path for path, x in take_apart(module)[0].items()}
            current_graph_recorder("compile").names.update(names)
        result = forward(*jax.tree.unflatten(inputs, map(Tensor.from_graph_value, graph.inputs)))
        if type(result) is tuple or isinstance(result, Iterator):
            result = list(result)
        outputs, form = jax.tree.flatten(result, _is_tensor)
        graph.output(*outputs)
    model = InferenceSession().load(graph, buckets=buckets)
    set_forms(model, inputs, form)
    return model


def _is_tensor(node: object) -> bool:
    return isinstance(node, Handle)


def _as_type(leaf: Type | jax.ShapeDtypeStruct) -> Type:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return TensorType(leaf.dtype, [parse_dim(str(size)) for size in leaf.shape])
    return leaf


def _leaves(form: Any, inputs: tuple[object, ...], is_loaded: bool) -> list[Any]:
    try:
        return form.flatten_up_to(inputs)
    except ValueError as error:
        leaves, given = jax.tree.flatten(inputs, _is_tensor)
        if is_loaded and encode_form(given) == encode_form(form):  # a file holds no user's class
            return leaves
        raise UsageError(
            f"the inputs must be nested as their types were, {form}: {str(error)[:200]}"
        ) from None
