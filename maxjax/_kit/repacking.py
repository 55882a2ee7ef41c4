"""`RepackingOp`: a product that is faster once its weight has been laid out anew."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import jax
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


def repacked_once(matrix: Array, form: object, repack: Callable[[], list[Array]]) -> list[Array]:
    """Returns what a matrix is repacked into, of which all its models share one copy."""
    known = _forms_of(matrix)
    alive = [array for part in known.get(form, ()) if (array := part()) is not None]
    if alive and len(alive) == len(known[form]):
        return alive
    made = jax.block_until_ready(repack())
    known[form] = list(map(weakref.ref, made))
    return made


def _forms_of(matrix: Array) -> _Forms:
    if id(matrix) not in _forms:
        _keep(matrix, {})
    return _forms[id(matrix)]


def share_repacked(array: Array, alias: Array) -> None:
    """Says that a new array has the values and the device of another."""
    _keep(alias, _forms_of(array))


def _keep(array: Array, forms: _Forms) -> None:
    _forms[id(array)] = forms
    weakref.finalize(array, _forms.pop, id(array), None)
