"""The op for elementwise primitives whose meaning is not quite that of an op of `F`.

`lax.div` truncates integers, for one, and `lax.abs` has the slope 1 at 0.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.choices import check_choice
from maxjax._kit.op import Op
from maxjax._kit.roles import DTypeLike, Exacts
from maxjax._kit.traits import PARALLEL

# Saved models hold these names, which are those of the primitives.
_NAMED_ALIKE = """
    abs acos acosh add asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp clz complex
    conj cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igamma_grad_a
    igammac imag is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter polygamma
    population_count pow real rem rsqrt shift_left shift_right_arithmetic shift_right_logical sign
    sin sinh sqrt square stop_gradient sub tan tanh zeta
"""
FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in _NAMED_ALIKE.split()},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "not", "or", "xor")},
    "regularized_incomplete_beta": lax.betainc,
}
_WITH_OPTIONS: dict[str, Callable[..., Array]] = {
    "bitcast": lax.bitcast_convert_type,
    "integer_pow": lax.integer_pow,
    "reduce_precision": lax.reduce_precision,
    "round": lambda x, method: lax.round(x, lax.RoundingMethod(method)),
}


def _lax_elementwise(
    operands: Exacts, function: str, numbers: tuple[int, ...], dtype: DTypeLike | None = None
) -> Array:
    functions = FUNCTIONS | _WITH_OPTIONS
    check_choice("function", function, tuple(functions))
    options = numbers if dtype is None else [dtype]
    return functions[function](*jnp.broadcast_arrays(*operands), *options)


LAX_ELEMENTWISE = Op(_lax_elementwise, "lax", axes=PARALLEL, rowwise=True, id="lax_elementwise")
