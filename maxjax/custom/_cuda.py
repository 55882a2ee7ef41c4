"""Lowering for CUDA, which needs no GPU."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from maxjax._types.device import DeviceRef, accelerator_count, jax_device
from maxjax.custom._triton import check_triton_limits

# The writer of a kernel on refs can avoid neither.
_DEPRECATED = "The Pallas Triton backend is deprecated|Using pl.program_id in Pallas MGPU"


def lower_for_cuda(function: Callable[..., Any], operands: Sequence[Any]) -> str:
    """Returns a function's text for this machine's GPU, or for an H100 if there is none."""
    return _lower(function, operands).as_text()


def try_for_cuda(kernel: Callable[..., object], operands: Sequence[object]) -> None:
    """Raises what would keep a kernel from running, as far as this machine can tell."""
    # Under a mesh, only the whole program can be compiled.
    if not accelerator_count() or not jax.sharding.get_abstract_mesh().empty:
        _lower(kernel, operands)
        return
    # Only the compiler knows some limits, such as how much shared memory a product needs.
    with jax.default_device(jax_device(DeviceRef.GPU())):
        _lower(kernel, operands).compile()


def _lower(function: Callable[..., object], operands: Sequence[object]) -> jax.stages.Lowered:
    # JAX warns when a program is lowered, which is after this returns too, so the filter stays.
    warnings.filterwarnings("ignore", _DEPRECATED, DeprecationWarning)
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), list(operands))
    h100 = AbstractMesh((), (), abstract_device=AbstractDevice("NVIDIA H100", None, "gpu"))
    with contextlib.nullcontext() if accelerator_count() else use_abstract_mesh(h100):
        traced = jax.jit(function).trace(*types)
        check_triton_limits(traced.jaxpr.jaxpr)
        return traced.lower(lowering_platforms=("cuda",))
