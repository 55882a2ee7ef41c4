"""CPU kernels in C++, and the rules that choose them. docs/cpu-kernels.md describes them."""

from collections import Counter

from maxjax._ir.program import Program
from maxjax._ir.rules import body_of
from maxjax._kit.target import Target
from maxjax.ops._tuned.native import (
    attention,
    caching,
    experts,
    lookups,
    picking,
    products,
    rows,
    written_out,
)

_FAMILIES = products, experts, attention, written_out, caching, rows
_STARTS = [rule for family in _FAMILIES for rule in family.RULES]
RULES = [*_STARTS, *products.FOLLOWING_RULES, *lookups.RULES, *picking.RULES]


def describe(recorded: Program, tuned: Program, target: Target) -> str | None:
    """Says which kernels a model runs, or why it runs none, if it has ops that have kernels."""
    bodies, kernels = {body_of(op) for x in _STARTS for op in x.last}, {x.kernel for x in _STARTS}
    if not any(node.op.function in bodies and node.device.is_cpu() for node in recorded.walk()):
        return None
    counts = Counter(node.op.name for node in tuned.walk() if node.op in kernels)
    if not counts:
        return f"It runs no CPU kernel: {target.why_no_kernels or 'none suits its operands'}."
    calls = ", ".join(f"{name} ({count})" for name, count in counts.items())
    return f"It runs CPU kernels for {target.kernels}: {calls}."
