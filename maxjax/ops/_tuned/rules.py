"""The rules that choose a faster kernel for some nodes. The first that suits a node is applied."""

import inspect
import math

import jax.numpy as jnp
from jax import Array

from maxjax._ir.program import Use
from maxjax._ir.rules import Rule, Site
from maxjax._kit.op import Op
from maxjax._kit.padding import with_tail
from maxjax._kit.roles import Operand
from maxjax._kit.shapes import is_static
from maxjax._kit.traits import SIZED, Arguments
from maxjax.ops._tuned import native
from maxjax.ops._tuned.attention import softmax_times
from maxjax.ops.normalization import softmax
from maxjax.ops.products import matmul


def _softmax_matmul(scores: Operand, values: Operand) -> Array:
    scores, values = with_tail(scores, -math.inf, [-1]), with_tail(values, 0, [-2])
    return (inspect.unwrap(matmul) if scores.shape[-1] == 0 else softmax_times)(scores, values)


def _written_out_attention(site: Site, lhs: Use, rhs: Use) -> Arguments | None:
    if (first := site.made_by(lhs, softmax)) is None:
        return None
    scores, axis = first.values()
    is_last = axis % len(lhs.shape) == len(lhs.shape) - 1
    is_long = all(not is_static(size) or size >= 16 for size in lhs.shape[-2:])
    are_stacks = min(len(lhs.shape), len(rhs.shape)) > 2
    suits = is_last and is_long and are_stacks and scores.dtype == rhs.dtype == jnp.float32
    return {"scores": scores, "values": rhs} if suits else None


RULES = [
    *native.RULES,
    Rule(
        [matmul],
        _written_out_attention,
        Op(_softmax_matmul, "softmax_matmul", axes=SIZED, rowwise=True),
    ),
]
