"""Has JAX trace a function at symbolic sizes, and assumes of them no more than that takes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
from jax import Array
from jax.errors import InconclusiveDimensionOperation
from jax.extend import core

from maxjax._kit.checks import collecting
from maxjax._kit.constraints import Assumptions
from maxjax._kit.op import Spec
from maxjax._kit.shapes import UndecidedSize
from maxjax._kit.signature import map_sizes
from maxjax._types.dim import Dim, Length, evaluate
from maxjax.ops._jaxpr.sizes import LARGE, TYPICAL, TraceSizes, as_bound, at, calls_in
from maxjax.ops._jaxpr.terms import Unsupported
from maxjax.ops._jaxpr.watching import Answers, watching

# A function of the value of each name, and of the operands.
Function: TypeAlias = Callable[[Mapping[str, Length], Sequence[Array]], list[Array]]
_Order: TypeAlias = tuple[Dim, Dim]  # the first is at most the second

_MOST_ATTEMPTS = 24


class Trace(NamedTuple):
    jaxpr: core.ClosedJaxpr
    sizes: TraceSizes


def trace(function: Function, names: Sequence[str], operands: Sequence[Spec]) -> Trace:
    """Each question about sizes that stops JAX is answered one way, and if that fails the other."""
    pending: list[list[_Order]] = [[]]
    problem = ""
    for _ in range(_MOST_ATTEMPTS):
        if not pending:
            break
        assumed, assumptions = pending.pop(), Assumptions(names)
        try:
            _assume(assumptions, assumed)
        except ValueError:  # JAX has found that they contradict each other
            continue
        sizes, failure = TraceSizes(assumptions.stand_ins), None
        with watching() as answers, collecting(enabled=False):
            try:
                jaxpr = _attempt(function, assumptions.dims, operands)
            except Exception as error:  # the function is the user's, so it may raise anything
                failure = error
        if answers.as_number:
            raise Unsupported(f"{answers.as_number} needs a named size as a Python number")
        if failure is None and not any(question.is_a_branch for question in answers.undecided):
            _note_conditions(sizes, assumed, answers)
            return Trace(jaxpr, sizes)
        problem = problem or sizes.stand_ins.reworded(str(failure).partition("\n")[0])
        for ways in _open_questions(sizes, answers, failure):
            if not any(way in assumed for way in ways):
                pending += [[*assumed, way] for way in reversed(ways)]
                break
    raise Unsupported(f"JAX cannot trace it at symbolic sizes: {problem.rstrip('.')}")


def _assume(assumptions: Assumptions, assumed: Sequence[_Order]) -> None:
    for small, large in assumed:
        # JAX draws more conclusions from a limit on a name than from one on a quotient.
        if bound := as_bound(small, large):
            assumptions.assume(bound.left, bound.right)
        assumptions.assume(small, large)


def _attempt(
    function: Function, dims: Mapping[str, Length], operands: Sequence[Spec]
) -> core.ClosedJaxpr:
    return jax.make_jaxpr(lambda *arrays: function(dims, arrays))(*arrays_at(dims, operands))


def arrays_at(sizes: Mapping[str, Length], operands: Sequence[Spec]) -> list[jax.ShapeDtypeStruct]:
    shapes = (map_sizes(x.shape, lambda dim: evaluate(dim, sizes)) for x in operands)
    return list(map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in operands)))


def _note_conditions(sizes: TraceSizes, assumed: Sequence[_Order], answers: Answers) -> None:
    to_dim = sizes.stand_ins.to_dim
    for small, large in (*assumed, *(map(to_dim, x[:2]) for x in answers.ordered)):
        sizes.require(small, large)
    for pair in answers.unequal:
        sizes.require_unequal(*map(to_dim, pair))


def _open_questions(
    sizes: TraceSizes, answers: Answers, failure: BaseException | None
) -> Iterator[tuple[_Order, _Order]]:
    """Yields both answers, the likelier first, of each question that may have stopped JAX."""
    to_dim = sizes.stand_ins.to_dim

    def ways(small: Dim, large: Dim, size: int, gap: int = 1) -> tuple[_Order, _Order]:
        yes, no = (small, large), (large + gap, small)
        return (yes, no) if at(large - small, size) >= 0 else (no, yes)

    for small, large, is_a_branch in answers.undecided:
        if is_a_branch:
            yield ways(to_dim(small), to_dim(large), TYPICAL)
    if _is_undecided(failure):  # JAX catches the errors of some earlier ones itself
        for small, large, _ in answers.undecided[-1:]:
            yield ways(to_dim(small), to_dim(large), LARGE)
    # Shapes such as [min(n, 512)] and [n] agree only on one side of the limit.
    for _, lhs, rhs in calls_in(str(failure), "min|max"):
        yield ways(to_dim(lhs), to_dim(rhs), TYPICAL, gap=0)


def _is_undecided(error: BaseException | None) -> bool:
    if isinstance(error, InconclusiveDimensionOperation | UndecidedSize):
        return True
    return error is not None and _is_undecided(error.__cause__ or error.__context__)
