"""What Triton's compiler refuses, though Pallas lowers it."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from maxjax._kit.shapes import show
from maxjax._types.device import accelerator_architecture_name, accelerator_count

TRITON = "jax.experimental.pallas.triton"  # removed in JAX 0.12.2
_LARGEST_VALUE = 2**20
_AMPERE = 80


def has_triton() -> bool:
    return importlib.util.find_spec(TRITON) is not None


def nested(jaxpr: Jaxpr) -> Iterator[Any]:
    yield jaxpr
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from nested(inner)


def check_triton_limits(program: Jaxpr) -> None:
    """Raises `NotImplementedError` if Triton could not compile one of a program's kernels."""
    for jaxpr in nested(program):
        for equation in filter(_launches_triton, jaxpr.eqns):
            _check_kernel(equation.params["jaxpr"])


def _launches_triton(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "pallas_call" or equation.params["interpret"] or not has_triton():
        return False
    options = equation.params["compiler_params"]
    if options is None:
        return not getattr(jax.config, "jax_pallas_use_mosaic_gpu", False)
    return isinstance(options, importlib.import_module(TRITON).CompilerParams)


def _check_kernel(kernel: Jaxpr) -> None:
    card = accelerator_architecture_name()
    if accelerator_count() and int(card.removeprefix("sm_")) < _AMPERE:
        raise NotImplementedError(f"Triton needs compute capability 8.0 or more, got {card}.")
    for jaxpr in nested(kernel):
        for x in [*jaxpr.invars, *(x for equation in jaxpr.eqns for x in equation.outvars)]:
            if str(getattr(x.aval, "dtype", "")).startswith("float4"):
                raise NotImplementedError("Triton takes no float4.")
            # A ref is only a pointer, so it may be of any size.
            if isinstance(x.aval, ShapedArray) and x.aval.size > _LARGEST_VALUE:
                raise NotImplementedError(
                    f"Triton takes at most {_LARGEST_VALUE} elements in a value, got shape "
                    f"{show(x.aval.shape)}. Use a smaller block."
                )
