"""A module's `forward`, recorded once and loaded as a model."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from maxjax._dispatch.dispatcher import gives_arrays
from maxjax._dispatch.handles import Handle, new_tensor, storage_of
from maxjax._types.tensor_type import Type
from maxjax.engine import InferenceSession, Model
from maxjax.graph import Graph
from maxjax.tensor import Tensor


class CompiledModule:
    """What `Module.compile` returns. Call it with the inputs, in order.

    It gives a `Tensor`, or a list if `forward` returned several; nested results keep their
    form. If an input is a `jax.Array`, so are the results.

    Attributes:
        model: The engine's `Model`, which holds the weights.
    """

    def __init__(self, name: str, forward: Callable[..., Any], types: Sequence[Type]) -> None:
        with Graph(name, input_types=types) as graph:
            result = forward(*map(Tensor.from_graph_value, graph.inputs))
            if type(result) is tuple or isinstance(result, Iterator):
                result = list(result)
            outputs, self._form = jax.tree.flatten(result, lambda x: isinstance(x, Handle))
            graph.output(*outputs)
        self.model: Model = InferenceSession().load(graph)

    def __call__(self, *inputs: Any) -> Any:
        results = [new_tensor(storage_of(buffer)) for buffer in self.model.execute(*inputs)]
        if gives_arrays(inputs):
            return jax.tree.unflatten(self._form, [tensor.__jax_array__() for tensor in results])
        return jax.tree.unflatten(self._form, results)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program and its weights to one file, for `InferenceSession().load(path)`."""
        self.model.save(path)

    def __repr__(self) -> str:
        return f"CompiledModule({self.model!r})"
