"""Compiles a function for H100s."""

import maxjax
from maxjax import DeviceRef, Graph, InferenceSession, TensorType

KIB, MIB = 2**10, 2**20


def on_card(dtype, *shape, card=0):
    return TensorType(dtype, shape, DeviceRef.GPU(card))


def compile_for_h100(function, *types, **sizes):
    """Compiles the graph of a function, with named dims padded to `sizes`."""
    graph = Graph("test", function, types)
    model = InferenceSession().load(graph, buckets=sizes) if sizes else graph
    return maxjax.dry_run(model, "8xh100", **sizes)
