"""The stage that is an XLA program: it chooses the sizes to compile for, and runs at them."""

import collections
import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array

from maxjax._dispatch import eager
from maxjax._ir.program import Kind, Program, Value
from maxjax._ir.tracing import find_twins, trace
from maxjax._kit.body import Data
from maxjax._kit.checks import Report, collecting
from maxjax._kit.packed import Stored, pack
from maxjax._kit.padding import true_sizes
from maxjax._kit.signature import dims_in
from maxjax._passes.batching import split_batch
from maxjax._passes.padding import Demands, exact_dims, pad, with_sizes
from maxjax._passes.proving import prove_indices
from maxjax._passes.resorting import resort
from maxjax._types.defaults import setting
from maxjax._types.device import DeviceRef, is_gpu, jax_device
from maxjax._types.dim import evaluate, names_in
from maxjax.engine import _edges
from maxjax.engine._buckets import Buckets, finer
from maxjax.engine._garbage import collector_paused
from maxjax.engine._stages import Slots
from maxjax.engine._waste import Waste
from maxjax.errors import MaxjaxError

# How many programs a stage keeps, besides those of `warm_up`. The least recently used is dropped.
CACHED_PROGRAMS = 256
CACHED_SIZES = 4096
_MOST_HALVINGS = 4  # of a bucket, for the steps of a finer ladder


Outcome: TypeAlias = tuple[list[Stored], Report | None]
Function: TypeAlias = Callable[..., Outcome]


class Variant(NamedTuple):
    """The sizes that a program is compiled for. That of a `padded` name is its bucket size."""

    sizes: tuple[int, ...]
    padded: tuple[str, ...] = ()


class Route(NamedTuple):
    """How a call at some true sizes is run. `pads` and `crops` give positions and new shapes."""

    variant: Variant
    extra: tuple[Data, ...]  # the argument that holds the true sizes, if any is padded
    pads: dict[int, tuple[int, ...]]
    crops: dict[int, tuple[int, ...]]


def _picker(slots: Sequence[int]) -> Callable[[Slots], Sequence[Data]]:
    """Returns a function that reads these slots at once, which is quick for many weights."""
    return operator.itemgetter(*slots) if len(slots) > 1 else lambda xs: [xs[i] for i in slots]


class Compiled:
    """A program that one device runs without a break.

    Attributes:
        buckets: The bucket sizes of its names, or None if the program is compiled for each size.
        varied: The names that have had more than one size, or are expected to.
        variants: The variants that have been compiled, in order.
    """

    sharing = ""  # how several devices come to share it, for `explain`

    def __init__(
        self,
        name: str,
        program: Program,
        device: DeviceRef,
        inputs: Sequence[int],
        outputs: Sequence[int],
        check_indices: bool,
    ) -> None:
        self.name, self.program, self.device = name, program, device
        self.inputs, self.outputs, self.check_indices = inputs, outputs, check_indices
        self.donated = [i for i, input in enumerate(program.inputs) if input.kind is Kind.BUFFER]
        self.names = names_in(dims_in(program))
        self.buckets: Buckets | None = None
        self.varied: set[str] = set()
        self.variants: dict[Variant, None] = {}
        self.on_compile: Callable[[Compiled], None] = lambda stage: None
        self.devices: Sequence[DeviceRef] = (device,)
        self._on_host = not is_gpu(device)  # where it pads and crops
        self._first: dict[str, int] = {}
        self._widest: dict[str, int] = {}
        self._warm: dict[Variant, jax.stages.Wrapped] = {}
        self._refused: set[Variant] = set()
        self._arguments = _picker(inputs)
        self._route = functools.lru_cache(CACHED_SIZES)(self._find_route)
        self._compiled = functools.lru_cache(CACHED_PROGRAMS)(self._compile)
        self._traceable = functools.lru_cache(CACHED_PROGRAMS)(
            lambda *sizes: jax.jit(self.function(self._named(sizes)))
        )

    @functools.cached_property
    def exact_dims(self) -> dict[str, str]:
        """The names that are never padded, each with the reason."""
        if self.buckets is None:
            return dict.fromkeys(self.names, "buckets=False")
        return exact_dims(self.program)

    @functools.cached_property
    def _demands(self) -> Demands:
        return Demands(self.program)

    @functools.cached_property
    def _waste(self) -> Waste:
        return Waste(self.program)

    def _named(self, sizes: Iterable[int]) -> dict[str, int]:
        return dict(zip(self.names, sizes, strict=True))

    def function(
        self, sizes: Mapping[str, int], padded: Sequence[str] = (), *, in_parts: bool = False
    ) -> Function:
        """Returns the program for JAX to trace. The sizes may be JAX's symbolic dims.

        If some are `padded`, it takes their true sizes as one more argument. `in_parts` lets it
        split a large batch, and a long program.
        """
        named = prove_indices(self.program if padded else resort(self.program, sizes))
        named = split_batch(named, sizes, padded) if in_parts else named
        named = pad(named, padded) if padded else named
        sized, twins = with_sizes(named, sizes, padded), find_twins(named)

        def program(*arguments: Array) -> Outcome:
            known = {name: arguments[-1][i] for i, name in enumerate(padded)}
            with setting(true_sizes, known), collecting(enabled=self.check_indices) as found:
                results = trace(sized, arguments[: len(sized.inputs)], twins, in_sections=in_parts)
                return results, found.report()

        program.__name__ = self.name
        return program

    def _jit(self, variant: Variant) -> jax.stages.Wrapped:
        sharding = jax.sharding.make_single_device_sharding(jax_device(self.device))
        return jax.jit(
            self.function(self._named(variant.sizes), variant.padded, in_parts=self._on_host),
            in_shardings=sharding,
            out_shardings=sharding,
            donate_argnums=self.donated,
            compiler_options=eager.COMPILER_OPTIONS,
        )

    def _compile(self, variant: Variant) -> jax.stages.Wrapped:
        self.variants[variant] = None
        self.on_compile(self)
        return self._jit(variant)

    def share_executables(self, twin: "Compiled") -> None:
        """Has a stage run what another compiles, whose program does the same work."""
        self._compiled = twin._compiled

    def variant_for(self, sizes: Mapping[str, int]) -> Variant:
        """Chooses the variant that runs a call of these true sizes.

        The first sizes that a stage meets are compiled exactly. A name is padded once it has had a
        second size. A variant that is compiled already is preferred to a new one.
        """
        exact = Variant(tuple(sizes[name] for name in self.names))
        self.varied.update(n for n in self.names if self._first.setdefault(n, sizes[n]) != sizes[n])
        if self.buckets is None or exact in self.variants:
            return exact
        buckets = {
            name: bucket
            for name in self.names
            if (name in self.varied or name in self.buckets.chosen)
            and name not in self.exact_dims
            and (bucket := self.buckets.bucket_of(name, sizes[name]))
        }
        # Try the compiled variants first. One may be exact in a name that has varied since.
        for padded in (*(x.padded for x in list(self.variants)), None):
            chosen = {n: bucket for n, bucket in buckets.items() if padded is None or n in padded}
            variant = Variant(tuple(chosen.get(n, sizes[n]) for n in self.names), tuple(chosen))
            is_wanted = variant in self.variants if padded is not None else bool(chosen)
            if is_wanted and variant not in self._refused:
                return variant if self._demands.are_met(sizes, {**sizes, **chosen}) else exact
        return exact

    def _narrowed(self, own: Variant, sizes: Mapping[str, int]) -> Variant:
        """Returns a variant on finer ladders, if the padding of several dims takes much memory.

        The buckets that the user has chosen, or warmed up, stay as they are.
        """
        if self.buckets is None or not own.padded or own in self._warm:
            return own
        coarse = fine = self._named(own.sizes)
        free = [name for name in own.padded if name not in self.buckets.chosen]
        finest = coarse | {name: sizes[name] for name in free}
        for halvings in range(2, _MOST_HALVINGS + 1):
            if self._waste.has_room(finest, fine):
                break
            fine = coarse | {name: finer(sizes[name], coarse[name], halvings) for name in free}
        narrow = own._replace(sizes=tuple(fine.values()))
        return narrow if narrow not in self._refused and self._demands.are_met(sizes, fine) else own

    def _widened(self, own: Variant, sizes: Mapping[str, int]) -> Variant:
        """Returns a wider variant than the sizes' own, if running it costs them little more.

        One that is compiled already comes first. A new one grows toward the widest sizes seen.
        """
        least = self._named(own.sizes)
        self._widest.update({n: max(size, self._widest.get(n, 0)) for n, size in least.items()})
        if self.buckets is None or own in self.variants or not self._waste.may_be_small:
            return own
        fixed = {*self.exact_dims, *self.buckets.chosen, *(n for n in sizes if sizes[n] < 2)}
        free = [name for name in self.names if name in self.varied and name not in fixed]

        def serves(variant: Variant) -> bool:
            wide = self._named(variant.sizes)
            fits = all(
                wide[n] >= sizes[n] if n in free and n in variant.padded else wide[n] == least[n]
                for n in self.names
            )
            is_padded = all(n in variant.padded for n in self.names if wide[n] != sizes[n])
            if not (fits and is_padded) or variant in self._refused:
                return False
            return self._waste.is_small(sizes, wide) and self._demands.are_met(sizes, wide)

        if compiled := list(filter(serves, list(self.variants))):
            return min(compiled, key=lambda variant: math.prod(variant.sizes))
        growing = collections.deque(free)
        while growing:  # a step of each name in turn
            wide, name = self._named(own.sizes), growing.popleft()
            wide[name] = self.buckets.bucket_of(name, wide[name] + 1) or 0
            padded = tuple(n for n in self.names if n == name or n in own.padded)
            wider = Variant(tuple(wide.values()), padded)
            if 0 < wide[name] <= self._widest[name] and serves(wider):
                own = wider
                growing.append(name)
        return own

    def _find_route(self, *true: int) -> Route:
        sizes = self._named(true)
        variant = self._widened(self._narrowed(self.variant_for(sizes), sizes), sizes)
        buckets = self._named(variant.sizes)

        def changes(values: Iterable[Value], to: dict[str, int]) -> dict[int, tuple[int, ...]]:
            named = ((i, x) for i, x in enumerate(values) if variant.padded and names_in(x.shape))
            return {i: _shape(x, to) for i, x in named if _shape(x, sizes) != _shape(x, buckets)}

        return Route(
            variant,
            self._sizes_argument([sizes[name] for name in variant.padded]),
            changes((input.value for input in self.program.inputs), buckets),
            changes(self.program.outputs, sizes),
        )

    def _sizes_argument(self, sizes: Sequence[int]) -> tuple[Data, ...]:
        """Returns the true sizes of the padded dims as the program takes them, if it has any."""
        return (np.array(sizes, np.int64),) if sizes else ()

    def warm(self, variant: Variant) -> None:
        """Compiles a variant ahead of any call, and keeps it for the model's life."""
        if variant not in self._warm:
            with collector_paused():
                jitted = self._compiled(variant) if variant in self.variants else self._jit(variant)
                self.lowered(variant, jitted).compile()
            self._warm[variant], self.variants[variant] = jitted, None

    def lowered(
        self, variant: Variant, jitted: jax.stages.Wrapped | None = None
    ) -> jax.stages.Lowered:
        types = self.argument_types(self._named(variant.sizes))
        types += [self._sizes_type(len(variant.padded))] if variant.padded else []
        return (jitted or self._jit(variant)).lower(*types)

    def _sizes_type(self, count: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count,), np.int64)

    def argument_types(self, sizes: Mapping[str, int]) -> list[object]:
        values = (input.value for input in self.program.inputs)
        types = [jax.ShapeDtypeStruct(_shape(x, sizes), x.dtype) for x in values]
        return [jax.eval_shape(pack, x) if i in self.donated else x for i, x in enumerate(types)]

    def has_effects(self) -> bool:
        """Whether a program of static sizes calls back into Python, as only a user's op may."""
        if all(node.op.id for node in self.program.walk()):
            return False
        with jax.enable_x64(True):
            return bool(jax.make_jaxpr(self.function({}))(*self.argument_types({})).effects)

    def run(self, values: Slots, sizes: dict[str, int]) -> Report | None:
        route = self._route(*[sizes[name] for name in self.names])
        with contextlib.nullcontext() if route.variant in self.variants else collector_paused():
            compiled = self._warm.get(route.variant) or self._compiled(route.variant)
            try:
                return self._execute(compiled, route, values)
            except MaxjaxError:  # raised while tracing
                self.variants.pop(route.variant, None)
                if not route.variant.padded:
                    raise
        self._refused.add(route.variant)  # a kernel may take a size and not its bucket
        self._route.cache_clear()
        return self.run(values, sizes)

    def _execute(self, compiled: jax.stages.Wrapped, route: Route, values: Slots) -> Report | None:
        if not route.extra:
            return self._deliver(values, *compiled(*self._arguments(values)))
        arguments = list(self._arguments(values))
        via_host = _edges.crops_on_host((arguments[i] for i in route.pads), self._on_host)
        for position, shape in route.pads.items():
            arguments[position] = _edges.padded(arguments[position], shape, self._on_host)
        results, report = compiled(*arguments, *route.extra)
        for position, shape in route.crops.items():
            results[position] = _edges.cropped(results[position], shape, via_host)
        return self._deliver(values, results, report)

    def run_traced(self, values: Slots, sizes: dict[str, int]) -> Report | None:
        traceable = self._traceable(*[sizes[name] for name in self.names])
        return self._deliver(values, *traceable(*self._arguments(values)))

    def _deliver(
        self, values: Slots, results: list[Stored], report: Report | None
    ) -> Report | None:
        for slot, result in zip(self.outputs, results, strict=True):
            values[slot] = result
        return report


def _shape(value: Value, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes) for size in value.shape)
