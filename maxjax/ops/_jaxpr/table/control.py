"""Calls, branches and loops."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend import core

from maxjax._dispatch.handles import Handle
from maxjax._types.defaults import resolve_device
from maxjax._types.dim import Length
from maxjax._types.tensor_type import TensorType
from maxjax.ops import activations, comparisons, control_flow, logic, reductions, scanning, shaping
from maxjax.ops._jaxpr.equations import CALLS, OWN_DERIVATIVES, AnyJaxpr, Equation, entry
from maxjax.ops._jaxpr.terms import Unsupported, View, call_for_several, pointwise


@entry(*CALLS)
def _call(equation: Equation, *operands: View, **parameters: AnyJaxpr) -> list[View]:
    reader, function = equation.reader, parameters[CALLS[equation.name]]
    if equation.name not in OWN_DERIVATIVES or _is_softmax(equation.source):
        return reader.inline(function, operands)
    if _is_relu(equation.source):
        return [pointwise("relu", activations.relu, equation.dtype, *operands)]
    return reader.inline(function, list(map(reader.before_rule, operands)))


def _is_softmax(equation: core.JaxprEqn) -> bool:
    """From JAX 0.12 its softmax has a rule, which gives what its ops would."""
    rule = getattr(equation.params.get("jvp_jaxpr_fun"), "debug_info", None)
    if rule is None or rule.func_name != "_softmax_jvp":
        return False
    return str(rule.func_filename).startswith(jax.__path__[0])


def _is_relu(equation: core.JaxprEqn) -> bool:
    """Whether it has the values and the derivative of `jax.nn.relu`, and so of `F.relu`."""
    is_alike = equation.primitive.name == "custom_jvp_call" and len(equation.invars) == 1
    if not (is_alike and equation.params["call_jaxpr"].jaxpr.debug_info.func_name == "relu"):
        return False
    if not jax.numpy.issubdtype((x := equation.invars[0].aval).dtype, np.floating):  # type: ignore[attr-defined]
        return False

    def own(x: jax.Array) -> jax.Array:
        return equation.primitive.bind(x, **equation.primitive.get_bind_params(equation.params))[0]

    texts = (jax.make_jaxpr(lambda x: jax.jvp(f, [x], [x]))(x) for f in (own, jax.nn.relu))  # noqa: B023
    return len(set(map(str, texts))) == 1


@entry("cond")
def _cond(
    equation: Equation,
    *operands: View,
    branches: Sequence[AnyJaxpr],
    branches_platforms: Sequence[Sequence[str] | None] | None = None,
    **_: object,
) -> list[View]:
    if branches_platforms:  # only its own platform can compile each branch
        *others, last = branches_platforms
        if last is not None or any(set(names or ()) - {"tpu", "mosaic"} for names in others):
            raise Unsupported
        return equation.reader.inline(branches[-1], operands[1:])  # the default one
    bodies = list(map(equation.reader.body, branches))

    def choose(first: int, index: Handle, *arguments: Handle) -> Sequence[object]:
        own = functools.partial(bodies[first].record, *arguments)
        if first == len(bodies) - 1:
            return own()
        types = [TensorType(x.dtype, x.shape, resolve_device()) for x in equation.results]
        later = functools.partial(choose, first + 1, index, *arguments)
        return control_flow.cond(comparisons.equal(index, first), types, own, later)

    return call_for_several(functools.partial(choose, 0), equation.results, *operands)


@entry("while")
def _while(
    equation: Equation,
    *operands: View,
    cond_jaxpr: AnyJaxpr,
    body_jaxpr: AnyJaxpr,
    cond_nconsts: int,
    body_nconsts: int,
) -> list[View]:
    test, body = map(equation.reader.body, (cond_jaxpr, body_jaxpr))
    first, rows = (
        cond_nconsts + body_nconsts,
        test.results[0].shape,
    )  # under vmap, a verdict for each

    def record(*tensors: Handle) -> list[object]:
        def verdict(*values: Handle) -> Handle:
            return test.record(*tensors[:cond_nconsts], *values)[0]

        def goes_on(*values: Handle) -> object:
            return reductions.any(verdict(*values), None) if rows else verdict(*values)

        def step(*values: Handle) -> Sequence[object]:
            new = body.record(*tensors[cond_nconsts:first], *values)
            if not rows:
                return new
            moving = verdict(*values)
            masks = (shaping.reshape(moving, [*rows, *[1] * (x.rank - len(rows))]) for x in new)
            return list(map(logic.where, masks, new, values))

        return control_flow.while_loop(tensors[first:], goes_on, step)

    return call_for_several(record, equation.results, *operands)


@entry("scan")
def _scan(
    equation: Equation,
    *operands: View,
    jaxpr: AnyJaxpr,
    length: Length,
    reverse: bool,
    **_: object,
) -> list[View]:
    body = equation.reader.body(jaxpr)
    if (len(body.inputs), len(body.results)) != (len(operands), len(equation.results)):
        raise Unsupported
    # JAX's releases count these in different parameters, but what is stacked has one more axis.
    pairs = zip(body.results, equation.results, strict=True)
    carried = sum(len(inner.shape) == len(outer.shape) for inner, outer in pairs)
    end = sum(len(x.shape) == len(y.shape) for x, y in zip(body.inputs, operands, strict=True))

    def record(*tensors: Handle) -> list[object]:
        def step(carry: Sequence[Handle], rows: Sequence[Handle]) -> tuple[object, object]:
            results = body.record(*tensors[: end - carried], *carry, *rows)
            return results[:carried], results[carried:]

        carry, stacked = list(tensors[end - carried : end]), list(tensors[end:])
        last, ys = scanning.scan(step, carry, stacked, length=length, reverse=reverse)
        return [*last, *ys]

    return call_for_several(record, equation.results, *operands)
