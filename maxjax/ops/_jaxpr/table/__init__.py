"""What each of JAX's primitives is in ops, a file to a family. `Equation` says how to add one."""

from maxjax.ops._jaxpr.table import (
    control,
    elementwise,
    indexing,
    newer,
    products,
    reductions,
    shapes,
    windows,
)

__all__ = [
    "control",
    "elementwise",
    "indexing",
    "newer",
    "products",
    "reductions",
    "shapes",
    "windows",
]
