"""Types as MLIR types, such as `tensor<?x4xf32, {device = "cpu:0", dims = ["batch", "4"]}>`."""

import functools
from typing import Any

from jax.extend.mlir import ir

from maxjax._types.device import DeviceRef
from maxjax._types.dim import Dim, StaticDim, parse_dim
from maxjax._types.layouts import FilterLayout
from maxjax._types.shape import Shape
from maxjax.dtype import DType
from maxjax.errors import DTypeError, UsageError

_ELEMENTS = {
    DType.bool: "i1",
    DType.bfloat16: "bf16",
    DType.complex64: "complex<f32>",
    DType.complex128: "complex<f64>",
    **{DType(f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{DType(f"uint{bits}"): f"ui{bits}" for bits in (8, 16, 32, 64)},
    **{d: "f" + d.name[5:].replace("_", "").upper() for d in DType if d.name.startswith("float")},
}
_DTYPES = {element: dtype for dtype, element in _ELEMENTS.items()}
_context = functools.cache(ir.Context)


def write(
    dtype: DType, shape: Shape, device: DeviceRef, layout: FilterLayout | None, *, mutable: bool
) -> ir.Type:
    with ir.Context.current or _context(), ir.Location.unknown():
        notes = {
            "device": ir.StringAttr.get(str(device)),
            "dims": ir.ArrayAttr.get([ir.StringAttr.get(str(dim)) for dim in shape]),
        }
        if layout is not None:
            notes["layout"] = ir.StringAttr.get(layout.name)
        dynamic = ir.ShapedType.get_dynamic_size()
        sizes = [int(dim) if isinstance(dim, StaticDim) else dynamic for dim in shape]
        element = ir.Type.parse(_ELEMENTS[dtype])
        if mutable:
            return ir.MemRefType.get(sizes, element, memory_space=ir.DictAttr.get(notes))
        return ir.RankedTensorType.get(sizes, element, encoding=ir.DictAttr.get(notes))


def read(
    shaped: object, *, mutable: bool
) -> tuple[DType, list[Dim], DeviceRef, FilterLayout | None]:
    """Reads a type. One that `write` did not make is on the CPU, with `?` named `dim<axis>`."""
    kind = ir.MemRefType if mutable else ir.RankedTensorType
    if not isinstance(shaped, kind):
        raise UsageError(f"from_mlir needs an MLIR {kind.__name__}, got {shaped!r}.")
    if str(shaped.element_type) not in _DTYPES:
        raise DTypeError(f"there is no dtype for MLIR's {shaped.element_type}.")
    attribute: Any = getattr(shaped, "memory_space" if mutable else "encoding")
    is_ours = isinstance(attribute, ir.DictAttr)
    notes: dict[str, Any] = {note.name: note.attr for note in attribute} if is_ours else {}
    if "dims" in notes:
        dims = [parse_dim(text.value) for text in notes["dims"]]
    else:
        sizes = enumerate(shaped.shape)
        dims = [Dim(f"dim{axis}" if shaped.is_dynamic_dim(axis) else n) for axis, n in sizes]
    label, _, number = (notes["device"].value if "device" in notes else "cpu:0").partition(":")
    layout = FilterLayout[notes["layout"].value] if "layout" in notes else None
    return _DTYPES[str(shaped.element_type)], dims, DeviceRef(label, int(number)), layout
