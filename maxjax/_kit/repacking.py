"""`RepackingOp`: a product that is faster once its weight has been laid out anew."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

from jax import Array

from maxjax._kit.op import Op


@dataclass(frozen=True, eq=False, kw_only=True)
class RepackingOp(Op):
    """An op of `(x, matrix, *options)`, which a model on a CPU replaces if the matrix is a weight.

    Attributes:
        suits: Says whether to, from the same arguments with types for operands.
        repack: Takes `(matrix, *options)` and gives a list of arrays. It runs once, at load.
        repacked: Takes `(x, those arrays, *options)`, and gives this op's result.
    """

    suits: Callable[..., bool]
    repack: Op
    repacked: Op


_Forms = dict[object, list[weakref.ref[Array]]]
_forms: dict[int, _Forms] = {}  # by the identity of a live array


def repacked_forms(matrix: Array) -> _Forms:
    """Returns what a matrix was repacked into, by options, so that models of it need one copy."""
    if id(matrix) not in _forms:
        _keep(matrix, {})
    return _forms[id(matrix)]


def share_repacked(array: Array, alias: Array) -> None:
    """Says that a new array has the values and the device of another."""
    _keep(alias, repacked_forms(array))


def _keep(array: Array, forms: _Forms) -> None:
    _forms[id(array)] = forms
    weakref.finalize(array, _forms.pop, id(array), None)
