"""The ops that go back to the function itself where its recorded ops cannot stand for it.

That is at sizes for which it was not traced, and under `jax.grad` if it has derivatives of its own.
A saved file does not hold the function, so it refuses both.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, NoReturn, TypeAlias

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from maxjax._kit.op import Op, Spec
from maxjax._kit.padding import is_padded
from maxjax._kit.records import record
from maxjax._kit.roles import Exact, Exacts, Role, Sizes
from maxjax._kit.shapes import at_most
from maxjax._kit.signature import dims_in
from maxjax._kit.traits import PARALLEL, SIZED
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Dim, Length, names_in
from maxjax.errors import ShapeError, UnsupportedError

# Two sizes with "<=" or "!=" between them, and the same in words.
Condition: TypeAlias = tuple[Length, str, Length, str]
Run: TypeAlias = Callable[[Sequence[Array], Sequence[Length]], list[Array]]


@record
@dataclasses.dataclass
class Original:
    """A function of operands and sizes. A file keeps only its name."""

    name: str
    function: dataclasses.InitVar[Run | None] = None

    def __post_init__(self, function: Run | None) -> None:
        self.run = function

    @property
    def is_well_formed(self) -> bool:
        return self.run is None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Original) and (self.name, self.run) == (other.name, other.run)

    def __hash__(self) -> int:
        return hash((self.name, self.run))

    def __str__(self) -> str:
        return self.name


def _check(conditions: Sequence[Condition], original: Original) -> None:
    for left, relation, right, text in conditions:
        if is_padded(left, right) or isinstance(left - right, Dim):
            continue  # it is checked on the true sizes
        if left == right if relation == "!=" else not at_most(left, right):
            raise ShapeError(
                f"the saved model needs {text}, since {original} was traced for such sizes alone."
            )


def _traced_for(
    results: Exacts,
    operands: Exacts,
    conditions: Annotated[Sequence[Condition], Role.OTHER],
    sizes: Sizes,
    has_rules: bool,
    original: Original,
) -> list[Array]:
    """Gives the `results` that the recorded ops made of the function's `operands`."""
    _check(conditions, original)
    if not (has_rules and (run := original.run)):
        return list(results)

    def jvp(primals: Sequence[list[Array]], tangents: Sequence[list[Array]]) -> object:
        moving = {i: x for i, x in enumerate(tangents[1]) if not isinstance(x, SymbolicZero)}

        def of_moving(given: dict[int, Array]) -> list[Array]:
            return run([given.get(i, x) for i, x in enumerate(primals[1])], sizes)

        return jax.jvp(of_moving, [{i: primals[1][i] for i in moving}], [moving])

    chosen = jax.custom_jvp(lambda results, operands: results)
    chosen.defjvp(jvp, symbolic_zeros=True)  # type: ignore[arg-type]
    return chosen(list(results), list(operands))


def _types(
    results: Sequence[Shaped], operands: object, conditions: Sequence[Condition], *rest: Original
) -> list[Spec]:
    _check(conditions, rest[-1])
    return [Spec(x.shape, x.dtype) for x in results]


def _rerun(operands: Exacts, sizes: Sizes, original: Original) -> list[Array]:
    assert original.run is not None
    return original.run(operands, sizes)


def _otherwise(
    operands: object, sizes: object, original: Original, **_: object
) -> tuple[Op, Sequence[object]] | None:
    return (_RERUN, (operands, sizes, original)) if original.run else None


def _takes_any_rows(results: Sequence[Shaped], conditions: object, **_: object) -> bool:
    batches = names_in(size for x in results for size in x.shape[:1])
    return set(batches).isdisjoint(names_in(dims_in(conditions)))


def _remark(conditions: Sequence[Condition], original: Original, **_: object) -> str:
    others = "are traced and compiled one by one" if original.run else "are refused"
    needs = " and ".join(text for *_, text in conditions)
    return needs and f"{original} was traced for {needs}. Other sizes {others}."


def _before_rule(x: Exact, original: Original) -> Array:
    """Keeps the derivatives of a function's ops from standing for the one that it was given."""

    def refuse(*_: object) -> NoReturn:
        raise UnsupportedError(
            f"{original} has a custom derivative, which a saved model does not keep.\n"
            "Differentiate the model that was compiled from the function."
        )

    if original.run:
        return lax.stop_gradient(x)
    same = jax.custom_jvp(lambda x: x)
    same.defjvp(refuse)
    return same(x)


_RERUN = Op(_rerun, "from_jax")
TRACED_FOR = Op(
    _traced_for,
    "from_jax",
    _types,
    SIZED,
    rowwise=_takes_any_rows,
    otherwise=_otherwise,
    remark=_remark,
    id="traced_for",
)
BEFORE_RULE = Op(_before_rule, "from_jax", axes=PARALLEL, rowwise=True, id="before_rule")
