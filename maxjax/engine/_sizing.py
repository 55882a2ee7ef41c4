"""A model's sizes as its user sees them: compiling ahead, and saying what is compiled and why."""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence

import jax

from maxjax._dispatch import mode
from maxjax._ir.origins import users_frame
from maxjax.engine._compiled import Compiled, Variant
from maxjax.errors import ArgumentError, OutOfRangeError, ShapeError

_COMPILES_BEFORE_WARNING = 16
_MOST_TO_WARM = 1024


class RecompileWarning(UserWarning):
    """A model has been compiled for many sizes of a dim that it cannot pad."""


def warm_up(name: str, stages: Sequence[Compiled], sizes: Mapping[str, list[int]]) -> None:
    """Compiles each stage whose names all have sizes. Sizes that an op refuses are left out."""
    from tqdm.auto import tqdm

    work = [
        (stage, variant)
        for stage in stages
        if sizes.keys() >= set(stage.names)
        for variant in _variants(stage, sizes)
    ]
    refusals = []
    with jax.enable_x64(True), mode.off_mesh():
        for stage, variant in tqdm(work, f"compiling {name}", unit="program", disable=None):
            try:
                stage.warm(variant)
            except (ShapeError, OutOfRangeError) as error:
                refusals.append(error)
    if work and len(refusals) == len(work):
        raise refusals[0]


def _variants(stage: Compiled, sizes: Mapping[str, list[int]]) -> list[Variant]:
    stage.varied.update(name for name in stage.names if len(sizes[name]) > 1)
    samples = [_ends_of_buckets(stage, name, sizes[name]) for name in stage.names]
    if (count := math.prod(map(len, samples))) > _MOST_TO_WARM:
        raise ArgumentError(
            f"these sizes need {count} programs, and the most is {_MOST_TO_WARM}.\n"
            "Give fewer sizes. model.explain() says which dims are not padded."
        )
    variants: dict[Variant, None] = {}
    for buckets in itertools.product(*samples):
        with jax.enable_x64(True):
            found = [
                stage.variant_for(dict(zip(stage.names, point, strict=True)))
                for point in itertools.product(*buckets)
            ]
        # A sampled size runs unpadded if an op refuses it, or if it was the model's first size.
        # The bucket's other sizes still need the padded program, so take the most padded one.
        variants[max(found, key=lambda variant: len(variant.padded))] = None
    return list(variants)


def _ends_of_buckets(stage: Compiled, name: str, sizes: list[int]) -> list[set[int]]:
    def bucket(size: int) -> int:
        is_padded = stage.buckets and name not in stage.exact_dims
        return (is_padded and stage.buckets and stage.buckets.bucket_of(name, size)) or size

    groups = (list(group) for _, group in itertools.groupby(sizes, bucket))
    return [{group[0], group[len(group) // 2], group[-1]} for group in groups]


def explain(
    name: str, stages: Sequence[Compiled], why_apart: str | None, kernels: str | None
) -> str:
    lines = [f"The model {name!r} is {len(stages)} XLA program{'s' * (len(stages) != 1)}."]
    lines += [kernels] if kernels else []
    nodes = (node for stage in stages for node in stage.program.walk())
    remarks = (node.op.remark(**node.arguments) for node in nodes if node.op.remark)
    lines += filter(None, dict.fromkeys(remarks))
    if why_apart and len(stages) > 1:
        lines.append(f"Its devices do not share a program: {why_apart}.")
    for number, stage in enumerate(stages):
        indent = "  " * (len(stages) > 1 or len(stage.devices) > 1)
        where = ", ".join(map(str, stage.devices))
        lines += [f"Program {number}, on {where}{stage.sharing}:"] if indent else []
        lines += [indent + line for line in (*_dims(stage), *_compiled(stage))]
    return "\n".join(lines)


def _dims(stage: Compiled) -> list[str]:
    def line(name: str) -> str:
        if stage.buckets is None or name in stage.exact_dims:
            return f"{name} is exact: {stage.exact_dims[name]}."
        if chosen := stage.buckets.chosen.get(name):
            return f"{name} is padded to {', '.join(map(str, chosen))}, and then by default."
        return f"{name} is padded{'' if name in stage.varied else ' once it has had two sizes'}."

    return list(map(line, stage.names))


def _compiled(stage: Compiled) -> list[str]:
    def show(variant: Variant) -> str:
        pairs = zip(stage.names, variant.sizes, strict=True)
        sizes = (f"{name} {'<=' if name in variant.padded else '='} {size}" for name, size in pairs)
        return f"Compiled for {', '.join(sizes) or 'its one size'}."

    return list(map(show, list(stage.variants))) or ["Not compiled yet."]


class RecompileWatch:
    """Warns once, when a dim that is not padded has made a program compile many times."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._warned = False

    def __call__(self, stage: Compiled) -> None:
        count = len(stage.variants)
        if count < _COMPILES_BEFORE_WARNING or self._warned:
            return
        if stage.varied & stage.exact_dims.keys():
            self._warned = True
            lines = [
                f"the model {self._name!r} has been compiled for {count} sizes, and compiles again "
                "for each new size of an exact dim.",
                *_dims(stage),
                _compiled(stage)[-1],
            ]
            warnings.warn("\n".join(lines), RecompileWarning, stacklevel=users_frame()[1])
