"""Calls the ops of the terms that some results need, and of no others."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from maxjax._dispatch.calls import LITERAL_SIZE
from maxjax._dispatch.define import call_op
from maxjax._dispatch.handles import Handle, described, shape_of
from maxjax._kit.moving import copy
from maxjax._types.defaults import resolve_device
from maxjax.ops import placement, rounding, shaping
from maxjax.ops._jaxpr.terms import Term, View


class Body(NamedTuple):
    """A function, a branch or a loop's body: the terms for its arguments, and its results."""

    inputs: Sequence[Term]
    results: Sequence[View]

    def record(self, *arguments: object) -> list[Handle]:
        values = dict(zip(self.inputs, arguments, strict=True))
        for term in _needed(self.results, known=values):
            values[term] = _record(term, [_seen(values[x.term], x, term) for x in term.operands])
        # Each result is a tensor of its own, so that a store into it changes no other.
        return [placement.constant(_seen(values[x.term], x)) for x in self.results]


def _needed(results: Iterable[View], known: Iterable[Term]) -> list[Term]:
    """Returns terms in the order that they were made. A model is too deep for recursion."""
    seen, pending, found = set(known), [x.term for x in results], []
    while pending:
        if (term := pending.pop()) not in seen:
            seen.add(term)
            found.append(term)
            pending += (x.term for x in term.operands)
    return sorted(found, key=lambda term: term.number)


def _record(term: Term, operands: Sequence[object]) -> object:
    if term.constant is not None:
        is_literal = term.constant.size <= LITERAL_SIZE and not hasattr(term.constant, "sharding")
        return term.constant if is_literal else call_op(copy, term.constant, resolve_device())
    assert term.record is not None
    result = term.record(*operands)
    if isinstance(result, list):
        return result
    if described(result).dtype != term.dtype:
        result = rounding.cast(result, term.dtype)
    # JAX and an op may write one size in two ways, as `n - n // 2` and `(n + 1) // 2`.
    return result if shape_of(result) == term.shape else shaping.rebind(result, term.shape)


def _seen(value: object, x: View, reader: Term | None = None) -> object:
    """Returns a term's value as it is viewed, with no more views than its reader needs."""
    if x == x.term.whole:
        return value
    is_whole = not (reader and reader.broadcasts)
    axes, compact = list(x.axes), x.compact().shape
    own = [axis for axis in axes if axis is not None]
    if compact != x.term.shape or own != sorted(own):
        for axis in reversed(range(len(x.term.shape))):
            if axis not in own:
                value = shaping.squeeze(value, axis)
        if own != sorted(own):
            value = shaping.permute(value, [sorted(own).index(axis) for axis in own])
        while (compact != x.shape or not is_whole) and axes and axes[0] is None:
            del axes[0]  # broadcasting adds leading axes
        for position, source in enumerate(axes):
            if source is None:
                value = shaping.unsqueeze(value, position)
    return shaping.broadcast_to(value, x.shape) if is_whole and compact != x.shape else value
