"""Errors for the habits of NumPy, JAX and PyTorch, which say how maxjax spells the same thing."""

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ParamSpec, TypeVar

from maxjax.errors import UsageError, blame

_P = ParamSpec("_P")
_R = TypeVar("_R")

_KEYWORDS = {"dim": "axis", "axes": "axis", "size": "shape"}

ARRAY_HABITS = {
    "astype": "Use .cast(dtype).",
    "at": "Assign in place, as in x[0] = 1, or use F.scatter.",
    "backward": "Gradients come from jax.grad.",
    "block_until_ready": "Use jax.block_until_ready(x).",
    "clone": "Use Tensor(x).",
    "contiguous": "Leave it out: every tensor is contiguous.",
    "copy": "Use Tensor(x).",
    "cpu": "Use .to(CPU()).",
    "cuda": "Use .to(Accelerator()).",
    "detach": "Use F.stop_gradient(x).",
    "dim": "Use .rank.",
    "expand": "Use .broadcast_to(shape).",
    "float": "Use .cast(DType.float32).",
    "grad": "Gradients come from jax.grad.",
    "half": "Use .cast(DType.float16).",
    "long": "Use .cast(DType.int64).",
    "masked_fill": "Use F.where(mask, value, x).",
    "numel": "Use .num_elements().",
    "numpy": "Use .to_numpy().",
    "requires_grad_": "Gradients come from jax.grad.",
    "size": "Use .shape, or .num_elements().",
    "swapaxes": "Use .transpose(i, j).",
    "view": "Use .reshape(shape).",
}

MODULE_HABITS = {
    "cpu": "Use .to(CPU()).",
    "cuda": "Use .to(Accelerator()).",
    "half": "Use .to(DType.float16).",
    "modules": "Use .descendants, a property that gives (name, module).",
    "named_children": "Use .children, a property that gives (name, module).",
    "named_modules": "Use .descendants, a property that gives (name, module).",
    "named_parameters": "Use .parameters, a property that gives (name, tensor).",
    "requires_grad_": "Use .freeze() or .unfreeze(), and give optax nn.trainable.",
    "zero_grad": "Leave it out: jax.grad returns new gradients each time.",
}


def missing_attribute(owner: object, name: str, habits: Mapping[str, str]) -> object:
    """The body of a `__getattr__`: raises the usual `AttributeError`, with advice for a habit."""
    if name not in habits or hasattr(type(owner), name):
        return object.__getattribute__(owner, name)  # which also repeats a property's own error
    raise AttributeError(f"{type(owner).__name__} has no attribute {name!r}.\n{habits[name]}")


def check_call(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> None:
    """Refuses arguments that do not fit a function's signature. It is slow, so call it last."""
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"{error}.\n{_advice(signature, len(args), kwargs)}") from None


def _advice(signature: inspect.Signature, count: int, keywords: Iterable[str]) -> str:
    parameters = signature.parameters
    for keyword in keywords:
        near = difflib.get_close_matches(_KEYWORDS.get(keyword, keyword), parameters, n=1)
        if near and keyword not in parameters:
            return f"Use {near[0]}= in place of {keyword}=."
    positional = [name for name, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]
    if count > len(positional) and positional[-1:] in (["shape"], ["dims"]):
        return f"Pass {positional[-1]} as one list, and any other argument by keyword."
    shown = [p.replace(annotation=p.empty) for p in parameters.values()]
    return f"It takes {inspect.Signature([p for p in shown if p.name not in ('self', 'cls')])}."


def explains_bad_calls(method: Callable[_P, _R]) -> Callable[_P, _R]:
    """Replaces Python's error for arguments that do not fit a method by that of `check_call`."""

    @functools.wraps(method)
    def explaining(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return method(*args, **kwargs)
        except TypeError:
            try:
                check_call(method, args, kwargs)
            except UsageError as error:
                is_constructor = method.__name__ == "__init__"
                blame(error, type(args[0]).__name__ if is_constructor else method.__name__)
                raise
            raise

    return explaining
