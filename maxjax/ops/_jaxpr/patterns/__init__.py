"""Finds the ops that JAX code spells out, so that they reach their kernels."""

from maxjax._kit.dtypes import is_float
from maxjax.ops._jaxpr.patterns import activations, norms
from maxjax.ops._jaxpr.terms import View


def recognized(x: View) -> View:
    """Returns the result of an elementwise primitive, as that of a larger op if it ends one."""
    if is_float(x.dtype) and x.term.kind in ("add", "mul", "div") and x.term.shape:
        for find in (*activations.PATTERNS, *norms.PATTERNS):
            if found := find(x.term.whole):
                return found.picked(x.axes, x.shape)
    return x
