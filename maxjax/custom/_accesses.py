"""What a kernel does to its refs, read from the jaxpr of its `pallas_call`.

Refs are given by their positions in that call. JAX exports no names for the effects on them.
"""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import Var, jaxprs_in_params


def written_refs(traced: Any) -> set[int]:
    return _refs_with(traced, "WriteEffect", "AccumEffect")


def may_update_a_scalar(traced: Any) -> bool:
    """Whether a kernel stores single elements, and reads from a ref that it writes."""
    stores_scalar = False
    for jaxpr in nested(_body(traced)):
        inputs = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
        used = {x for x in inputs if isinstance(x, Var)}
        for equation in jaxpr.eqns:
            if equation.primitive.name == "swap" and equation.invars[1].aval.size == 1:
                if equation.outvars[0] in used:  # the old value
                    return True
                stores_scalar = True
    return stores_scalar and not written_refs(traced).isdisjoint(_refs_with(traced, "ReadEffect"))


def _body(traced: Any) -> Any:
    return next(e for e in traced.eqns if e.primitive.name == "pallas_call").params["jaxpr"]


def _refs_with(traced: Any, *effects: str) -> set[int]:
    body = _body(traced)
    refs = [e.input for e in body.effects if type(e).__name__ in effects]
    return {position for position, ref in enumerate(body.invars) if ref in refs}


def nested(jaxpr: Any) -> Iterator[Any]:
    yield jaxpr
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from nested(inner)
