"""Lowering for CUDA, which needs no GPU."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from maxjax._types.device import accelerator_count


def lower_for_cuda(function: Callable[..., Any], operands: Sequence[Any]) -> str:
    """Returns a function's text for this machine's GPU, or for an H100 if there is none."""
    # Triton is the one backend that takes any kernel on every JAX version. It warns when a
    # program is lowered, which is after this returns too, so the filter has to stay.
    warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), list(operands))
    h100 = AbstractMesh((), (), abstract_device=AbstractDevice("NVIDIA H100", None, "gpu"))
    with contextlib.nullcontext() if accelerator_count() else use_abstract_mesh(h100):
        return jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",)).as_text()
