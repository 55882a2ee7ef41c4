"""Lowering for CUDA, which needs no GPU."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from maxjax._types.device import accelerator_count

# The writer of a kernel on refs can avoid neither.
_DEPRECATED = "The Pallas Triton backend is deprecated|Using pl.program_id in Pallas MGPU"


def lower_for_cuda(function: Callable[..., Any], operands: Sequence[Any]) -> str:
    """Returns a function's text for this machine's GPU, or for an H100 if there is none."""
    # JAX warns when a program is lowered, which is after this returns too, so the filter stays.
    warnings.filterwarnings("ignore", _DEPRECATED, DeprecationWarning)
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), list(operands))
    h100 = AbstractMesh((), (), abstract_device=AbstractDevice("NVIDIA H100", None, "gpu"))
    with contextlib.nullcontext() if accelerator_count() else use_abstract_mesh(h100):
        return jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",)).as_text()
