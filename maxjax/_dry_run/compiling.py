"""`dry_run`: plans a model for some cards, compiles each of its programs, and runs none."""

from collections.abc import Iterator, Mapping
from typing import SupportsIndex

import jax
import numpy as np

from maxjax._dispatch import mode
from maxjax._dry_run import hlo
from maxjax._dry_run.cards import MOST_CARDS, Machine
from maxjax._dry_run.memory import Data, bytes_of, on_fullest
from maxjax._dry_run.report import Collective, DryRun
from maxjax._dry_run.subjects import ModelLike, Subject, subject_of
from maxjax._ir.building import rewrite
from maxjax._ir.program import Kind, Node, Value
from maxjax._kit.signature import dims_in
from maxjax._kit.target import Target
from maxjax._types.device import DeviceRef
from maxjax._types.dim import names_in
from maxjax.engine._buckets import sizes_by_name
from maxjax.engine._compiled import Compiled, Variant
from maxjax.engine._meshes import Partitioned, automatic
from maxjax.engine._plan import Plan, make_plan
from maxjax.engine._stages import Exchange
from maxjax.errors import ArgumentError, DeviceError, MaxjaxError, UnsupportedError, blame


def dry_run(model: ModelLike, target: str, /, **sizes: SupportsIndex) -> DryRun:
    """Compiles a model for a GPU that need not be there, and reports what it would take.

    It needs the extra `dry-run`. Nothing runs, so it proves no result and no speed. The model's
    prints are left out.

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
        counted = [name for name, _ in subject.program.counts if name in missing]
        raise ArgumentError(
            f"it needs the size of {' and '.join(missing)}, as in {missing[0]}=8."
            + f"\nData decides {' and '.join(counted)}: give the most you expect." * bool(counted)
        )
    return sizes


def _places(subject: Subject, machine: Machine) -> dict[DeviceRef, int]:
    """Returns the card for each of the model's devices that is to be one."""
    devices = subject.program.devices
    places = {x: x.id for x in devices if x.is_gpu()} or {x: i for i, x in enumerate(devices)}
    needed = subject.mesh.size if subject.mesh else max(places.values(), default=0) + 1
    if needed > machine.size:
        raise DeviceError(
            f"the model needs {needed} cards, but the target has {machine.size}."
            + f"\nAsk for '{needed}x{machine.kind}'." * (needed <= MOST_CARDS)
        )
    return places


def _prints(node: Node) -> bool:
    """JAX compiles a call back into Python only for a real card, so a dry run leaves these out."""
    return node.op.has_effect and not node.programs


def _compile(subject: Subject, machine: Machine, target: str, sizes: dict[str, int]) -> DryRun:
    places, interface, options = _places(subject, machine), subject.interface, subject.options
    program = rewrite(subject.program, lambda _, node: node.outputs if _prints(node) else None)
    texts, scratch, buckets = [], 0, dict(sizes)
    collectives: list[Collective] = []
    with machine.standing_in(places), jax.enable_x64(True):
        plan = make_plan(
            interface, program, Target(mesh=subject.mesh), options, not subject.is_folded
        )
        weights = _weights(plan, subject, machine)
        data = Data(plan.schedule, len(interface.input_types), places, sizes)
        for number, stage in enumerate(plan.schedule.stages):
            if isinstance(stage, Exchange):
                collectives += _between_programs(stage, places, sizes)
            if not (isinstance(stage, Compiled) and stage.device in places):
                data.pass_stage(number, sizes, {})
                continue
            if isinstance(stage, Partitioned):
                stage.stand_in(weights)
            variant = stage.variant_for(sizes)
            compiled = _compiled(stage, variant)
            own = dict(zip(stage.names, variant.sizes, strict=True))
            texts.append(text := compiled.as_text() or "")
            collectives += hlo.collectives(text, len(stage.devices))
            scratch = max(scratch, compiled.memory_analysis().temp_size_in_bytes)  # type: ignore[union-attr]
            shardings = compiled.output_shardings[0] if subject.mesh else ()
            data.pass_stage(number, sizes | own, dict(zip(stage.outputs, shardings, strict=False)))
            buckets |= own
    return DryRun(
        model=interface.name,
        target=target,
        sizes=buckets,
        cards_used=subject.mesh.size if subject.mesh else len(places),
        cache_tokens=subject.cache_tokens,
        card_bytes=machine.card.memory,
        weight_bytes=on_fullest(
            ((x, bytes_of(x, {}, y.sharding)) for x, y in weights.items()), places
        ),
        data_bytes=data.peak,
        scratch_bytes=scratch,
        launches=sum(map(hlo.launches, texts)),
        collectives=collectives,
        text="\n".join(texts),
    )


def _compiled(stage: Compiled, variant: Variant) -> jax.stages.Compiled:
    try:
        return stage.lowered(variant).compile()
    except RuntimeError as error:
        if "Unknown backend" not in str(error):
            raise
        raise UnsupportedError(
            "JAX code in the model calls back into Python, which only a real GPU can compile.\n"
            "Take that out for the dry run."
        ) from error


def _weights(plan: Plan, subject: Subject, machine: Machine) -> dict[Value, jax.ShapeDtypeStruct]:
    def typed(x: Value) -> jax.ShapeDtypeStruct:
        sharding = None
        if mesh := subject.mesh:
            cards = np.reshape(machine.devices()[: mesh.size], mesh.devices.shape)
            spec = subject.shardings[x].spec if x in subject.shardings else jax.P()
            sharding = jax.NamedSharding(automatic(jax.sharding.Mesh(cards, mesh.axis_names)), spec)
        return jax.ShapeDtypeStruct(tuple(map(int, x.shape)), x.dtype, sharding=sharding)

    return {x: typed(x) for x in plan.tuned.values_of(Kind.WEIGHT, Kind.CONSTANT)}


def _between_programs(
    stage: Exchange, places: Mapping[DeviceRef, int], sizes: Mapping[str, int]
) -> Iterator[Collective]:
    """XLA does not see these, so each has its op's name, and the bytes of its largest operand."""
    node = stage.node
    group = sorted({places[x.device] for x in (*node.values, *node.outputs) if x.device in places})
    if len(group) > 1:
        yield Collective(node.op.name, max(bytes_of(x, sizes) for x in node.values), tuple(group))
