"""Lowering for CUDA, which needs no GPU."""

import contextlib
import warnings
from collections.abc import Sequence

import jax
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from maxjax._types.arrays import Shaped
from maxjax._types.device import DeviceRef, accelerator_count, jax_device
from maxjax.custom._registry import Function
from maxjax.custom._triton import check_triton_limits

# Warnings about how maxjax launches a kernel on refs, which its author can do nothing about.
_DEPRECATED = "The Pallas Triton backend is deprecated|Using pl.program_id in Pallas MGPU"


def cuda_obstacle(
    kernel: Function, operands: Sequence[Shaped], caller: Function | None = None
) -> Exception | None:
    """Returns what would keep a kernel from running, as far as this machine can tell.

    `caller`, a function around the kernel, is traced too, with the user's mesh.
    """
    # Only the compiler knows some limits, such as how much shared memory a product needs.
    # Under a mesh, though, only the whole program can be compiled.
    try:
        if accelerator_count() and jax.sharding.get_abstract_mesh().empty:
            with jax.default_device(jax_device(DeviceRef.GPU())):
                lower_for_cuda(kernel, operands).compile()
        else:
            lower_for_cuda(kernel, operands)
        if caller:
            jax.eval_shape(lambda: caller(*operands))
    except Exception as error:  # the refusals of Pallas, MLIR and XLA share no narrower base
        return error
    return None


def lower_for_cuda(function: Function, operands: Sequence[Shaped]) -> jax.stages.Lowered:
    """Lowers a function for this machine's GPU, or for an H100 if there is none."""
    # The filter stays in place, because JAX warns again when it lowers the caller's program.
    warnings.filterwarnings("ignore", _DEPRECATED, DeprecationWarning)
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), list(operands))
    h100 = AbstractMesh((), (), abstract_device=AbstractDevice("NVIDIA H100", None, "gpu"))
    with contextlib.nullcontext() if accelerator_count() else use_abstract_mesh(h100):
        traced = jax.jit(function).trace(*types)
        check_triton_limits(traced.jaxpr.jaxpr)
        return traced.lower(lowering_platforms=("cuda",))
