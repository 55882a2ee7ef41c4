"""`dry_run`: plans a model for some cards, compiles each of its programs, and runs none."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import SupportsIndex

import jax
import numpy as np

from maxjax._dispatch import mode
from maxjax._dry_run import hlo
from maxjax._dry_run.cards import Machine
from maxjax._dry_run.report import Collective, DryRun
from maxjax._dry_run.subjects import ModelLike, Subject, subject_of
from maxjax._ir.program import Kind, Value
from maxjax._kit.signature import dims_in
from maxjax._kit.target import Target
from maxjax._types.device import DeviceRef
from maxjax._types.dim import evaluate, names_in
from maxjax.engine._buckets import sizes_by_name
from maxjax.engine._compiled import Compiled
from maxjax.engine._meshes import Partitioned, automatic
from maxjax.engine._plan import Plan, make_plan
from maxjax.engine._stages import Exchange
from maxjax.errors import ArgumentError, DeviceError, MaxjaxError, blame


def dry_run(model: ModelLike, target: str, /, **sizes: SupportsIndex) -> DryRun:
    """Compiles a model for a GPU that need not be there, and reports what it would take.

    It needs the extra `dry-run`. Nothing runs, so it proves no result and no speed.

    Args:
        model: What `maxjax.compile`, `Module.compile`, `maxjax.load`, a session or `models.load`
            returns. Or else a `Graph`, the path of a saved model, or what `models.load` takes:
            these need no weights. In a model that names no GPU, each CPU is taken for a card.
        target: "h100", or a machine of several, such as "8xh100". A language model is split over
            all of them.
        **sizes: One for each named dim. Those of a language model's step are `tokens` and `batch`,
            and by default it decodes one token.

    Raises:
        ValueError: If the compiler is not installed, or the model needs more cards.
    """
    try:
        machine = Machine.named(target)
        with jax.core.eval_context(), mode.off_mesh():
            subject = subject_of(model, machine)
            return _compile(subject, machine, target, _sizes(subject, sizes))
    except MaxjaxError as error:
        blame(error, "dry_run")
        raise


def _sizes(subject: Subject, given: Mapping[str, SupportsIndex]) -> dict[str, int]:
    names = names_in(dims_in(subject.program))
    listed = sizes_by_name("the call", {name: [size] for name, size in given.items()}, names)
    sizes = subject.complete({name: size for name, (size,) in listed.items()})
    if missing := [name for name in names if name not in sizes]:
        raise ArgumentError(f"it needs the size of {' and '.join(missing)}, as in {missing[0]}=8.")
    return sizes


def _places(subject: Subject, machine: Machine) -> dict[DeviceRef, int]:
    """Returns the card for each of the model's devices that is to be one."""
    devices = subject.program.devices
    places = {x: x.id for x in devices if x.is_gpu()} or {x: i for i, x in enumerate(devices)}
    needed = subject.mesh.size if subject.mesh else max(places.values(), default=0) + 1
    if needed > machine.size:
        raise DeviceError(
            f"the model needs {needed} cards, but the target has {machine.size}.\n"
            f"Ask for '{needed}x{machine.kind}'."
        )
    return places


def _compile(subject: Subject, machine: Machine, target: str, sizes: dict[str, int]) -> DryRun:
    places = _places(subject, machine)
    texts, scratch = [], 0
    collectives: list[Collective] = []
    with machine.standing_in(places), jax.enable_x64(True):
        interface, program, options = subject[:3]
        plan = make_plan(
            interface, program, Target(mesh=subject.mesh), options, not subject.is_folded
        )
        weights = _weights(plan, subject, machine)
        for stage in plan.schedule.stages:
            if isinstance(stage, Exchange):
                collectives += _between_programs(stage, places, sizes)
            elif isinstance(stage, Compiled) and stage.device in places:
                if isinstance(stage, Partitioned):
                    stage.stand_in(weights)
                compiled = stage.lowered(stage.variant_for(sizes)).compile()
                texts.append(text := compiled.as_text() or "")
                collectives += hlo.collectives(text, len(stage.devices))
                scratch = max(scratch, compiled.memory_analysis().temp_size_in_bytes)  # type: ignore[union-attr]
    # What crosses from one program to the next is held beside the inputs and the outputs.
    updated = {slot for slot, first in plan.schedule.states.items() if slot != first}  # in place
    data = [x for i, x in enumerate(plan.schedule.values) if x not in weights and i not in updated]
    return DryRun(
        model=interface.name,
        target=target,
        sizes=sizes,
        cards_used=subject.mesh.size if subject.mesh else len(places),
        card_bytes=machine.card.memory,
        weight_bytes=_fullest(((x, _share(y)) for x, y in weights.items()), places),
        data_bytes=_fullest(((x, _bytes(x, sizes)) for x in data), places),
        scratch_bytes=scratch,
        launches=sum(map(hlo.launches, texts)),
        collectives=collectives,
        text="\n".join(texts),
    )


def _weights(plan: Plan, subject: Subject, machine: Machine) -> dict[Value, jax.ShapeDtypeStruct]:
    def typed(x: Value) -> jax.ShapeDtypeStruct:
        sharding = None
        if mesh := subject.mesh:
            cards = np.reshape(machine.devices()[: mesh.size], mesh.devices.shape)
            own = subject.shardings.get(x)
            sharding = jax.NamedSharding(
                automatic(jax.sharding.Mesh(cards, mesh.axis_names)), own.spec if own else jax.P()
            )
        return jax.ShapeDtypeStruct(tuple(map(int, x.shape)), x.dtype, sharding=sharding)

    return {x: typed(x) for x in plan.tuned.values_of(Kind.WEIGHT, Kind.CONSTANT)}


def _between_programs(
    stage: Exchange, places: Mapping[DeviceRef, int], sizes: Mapping[str, int]
) -> Iterator[Collective]:
    """XLA does not see these, so each has its op's name, and the bytes of its largest operand."""
    node = stage.node
    group = sorted({places[x.device] for x in (*node.values, *node.outputs) if x.device in places})
    if len(group) > 1:
        yield Collective(node.op.name, max(_bytes(x, sizes) for x in node.values), tuple(group))


def _bytes(x: Value, sizes: Mapping[str, int]) -> int:
    return math.prod(evaluate(size, sizes) for size in x.shape) * x.dtype.itemsize


def _share(x: jax.ShapeDtypeStruct) -> int:
    return math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize


def _fullest(sizes: Iterable[tuple[Value, int]], places: Mapping[DeviceRef, int]) -> int:
    totals = collections.Counter[DeviceRef]()
    for value, size in sizes:
        totals[value.device] += size
    return max((totals[device] for device in places), default=0)
