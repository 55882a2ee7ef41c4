"""A Griffe extension that shows each op as its callers see it, and not as its body does."""

import re
from typing import Any

import griffe

_TYPES = {
    "Array": "Tensor | jax.Array",
    "Axes": "int | Sequence[int] | None",
    "Exact": "TensorLike",
    "Exacts": "Sequence[TensorLike]",
    "Function": "Callable",
    "Indices": "TensorLike",
    "Ints": "int | Sequence[int]",
    "Mask": "TensorLike",
    "Operand": "TensorLike",
    "Operands": "Sequence[TensorLike]",
    "OutType": "TensorType | jax.ShapeDtypeStruct",
    "Size": "DimLike",
    "Sizes": "ShapeLike",
    "_Class": "type",
    "_F": "Callable",
}
_NAME = re.compile(rf"(?<![\w.])({'|'.join(_TYPES)})\b")


def _for_callers(annotation: Any) -> str | None:
    if annotation is None or str(annotation) == "Any":
        return None
    return _NAME.sub(lambda name: _TYPES[name[0]], str(annotation).replace("jax.Array", "Array"))


class ForCallers(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:  # only the plural is read as a doctest
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
        if isinstance(obj, griffe.Function):
            obj.returns = _for_callers(obj.returns)
            for parameter in obj.parameters:
                parameter.annotation = _for_callers(parameter.annotation)
        elif isinstance(obj, griffe.Attribute) and isinstance(obj.parent, griffe.Class):
            obj.value = None  # the expression that sets it is no part of the interface
            obj.labels = {"property" if "property" in obj.labels else "attribute"}
