"""The stages that are one XLA program on several devices."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jax
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding

from maxjax._dispatch.eager import COMPILER_OPTIONS
from maxjax._ir.program import Program, Value
from maxjax._kit.body import Data
from maxjax._kit.checks import Report
from maxjax._kit.packed import Packed, Stored, unpack
from maxjax._kit.ranks import RANKS, one_at_a_time
from maxjax._passes.merging import Column, Merged
from maxjax._types.device import DeviceRef, jax_device
from maxjax.engine import _edges
from maxjax.engine._compiled import Compiled, Outcome, Route, Variant
from maxjax.engine._stages import Slots


class Ranked(Compiled):
    """A merged program, under `shard_map`. Each column travels as one array, joined on axis 0."""

    sharing = ", which do the same work, with the collectives inside"

    def __init__(
        self,
        name: str,
        merged: Merged,
        slot_of: Callable[[Value], int],
        check_indices: bool,
    ) -> None:
        def slots(columns: Sequence[Column]) -> list[list[int | None]]:
            return [[x and slot_of(x) for x in column] for column in columns]

        self._taken, self._given = slots(merged.inputs), slots(merged.outputs)
        ends = (
            [x for x in itertools.chain(*c) if x is not None] for c in (self._taken, self._given)
        )
        inputs, outputs = ends
        super().__init__(name, merged.program, merged.ranks[0], inputs, outputs, check_indices)
        self.devices, self._columns = merged.ranks, merged.inputs
        self._zeros = functools.lru_cache(256)(self._make_zeros)

    @functools.cached_property
    def _split(self) -> NamedSharding:
        ranks = np.array(list(map(jax_device, self.devices)))
        return NamedSharding(Mesh(ranks, (RANKS,)), jax.P(RANKS))

    def bind(self, constants: Mapping[Value, Data]) -> None:
        """Finds the devices, and joins the columns of weights."""
        self._ranks = list(map(jax_device, self.devices))
        self._single = list(map(jax.sharding.make_single_device_sharding, self._ranks))
        self._fixed = [
            self._joined([x and constants[x] for x in column])
            if all(x is None or x in constants for x in column)
            else None
            for column in self._columns
        ]
        self._varying = [i for i, array in enumerate(self._fixed) if array is None]

    def _jit(self, variant: Variant) -> jax.stages.Wrapped:
        function = self.function(self._named(variant.sizes), variant.padded)
        scalars = [not input.value.shape for input in self.program.inputs] + [False]

        def on_rank(*parts: Stored) -> Outcome:
            arguments = [
                jax.tree.map(jax.numpy.squeeze, x) if is_scalar else x
                for x, is_scalar in zip(parts, scalars, strict=False)
            ]
            return jax.tree.map(jax.numpy.atleast_1d, function(*arguments))

        on_rank.__name__ = self.name
        specs = (*[self._split.spec] * len(self._taken), *[jax.P()] * bool(variant.padded))
        mesh, out = self._split.mesh, self._split.spec
        return jax.jit(
            jax.shard_map(on_rank, mesh=mesh, in_specs=specs, out_specs=out, check_vma=False),
            donate_argnums=self.donated,
            compiler_options=COMPILER_OPTIONS,
        )

    def argument_types(self, sizes: Mapping[str, int]) -> list[object]:
        def joined(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(self._whole(x.shape), x.dtype, sharding=self._split)

        return jax.tree.map(joined, super().argument_types(sizes))

    def _sizes_type(self, count: int) -> jax.ShapeDtypeStruct:
        return super()._sizes_type(count).update(sharding=self._split.update(spec=jax.P()))

    def _sizes_argument(self, sizes: Sequence[int]) -> tuple[Data, ...]:
        """A route keeps it on the devices, where each call would otherwise send it."""
        with jax.enable_x64(True):
            return jax.device_put(super()._sizes_argument(sizes), self._split.update(spec=jax.P()))

    def _whole(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        length, *rest = shape or (1,)
        return length * len(self.devices), *rest

    def _make_zeros(self, shape: tuple[int, ...], dtype: np.dtype, rank: int) -> Array:
        return jax.device_put(np.zeros(shape, dtype), self._ranks[rank])

    def _joined(self, parts: Sequence[Data | None]) -> Stored:
        """Views the ranks' arrays as one. Only scalars and what is not on its device are copied."""
        first = next(x for x in parts if x is not None)
        if all(type(x) is Packed for x in parts):
            return Packed(unpack(self._joined(jax.tree.leaves(parts))), first.dtype)
        if first.shape and all(type(x) is np.ndarray for x in parts):  # one transfer, not one each
            return jax.device_put(np.concatenate(cast(list[np.ndarray], parts)), self._split)
        shards = []
        for rank, part in enumerate(parts):
            x = (
                self._zeros(first.shape or (1,), first.dtype, rank)
                if part is None
                else unpack(part)
            )
            x = x if x.ndim else jax.device_put(np.asarray(x).reshape(1), self._ranks[rank])
            is_there = isinstance(x, Array) and x.sharding == self._single[rank]
            shards.append(x if is_there else jax.device_put(x, self._ranks[rank]))
        return jax.make_array_from_single_device_arrays(
            self._whole(first.shape), self._split, shards
        )

    def _execute(self, compiled: jax.stages.Wrapped, route: Route, values: Slots) -> Report | None:
        arguments: list[object] = list(self._fixed)
        edges = (values[slot] for i in route.pads for slot in self._taken[i] if slot is not None)
        via_host = _edges.crops_on_host(edges, self._on_host)
        for position in self._varying:
            parts = [None if slot is None else values[slot] for slot in self._taken[position]]
            if bucket := route.pads.get(position):
                parts = [
                    None if x is None else _edges.padded(x, bucket, self._on_host) for x in parts
                ]
            arguments[position] = self._joined(parts)
        with one_at_a_time:
            results, report = compiled(*arguments, *route.extra)
            for position, (whole, slots) in enumerate(zip(results, self._given, strict=True)):
                # This much is done while the program runs.
                own = {
                    x: self._part(whole, r, position) for r, x in enumerate(slots) if x is not None
                }
                if shape := route.crops.get(position):
                    own = _edges.cropped(own, shape, via_host)
                for slot, part in own.items():
                    values[slot] = part
            if self.device.is_cpu():  # queued collectives deadlock before JAX 0.12
                jax.block_until_ready(results)
        return report

    def _part(self, whole: Stored, rank: int, position: int) -> Stored:
        if isinstance(whole, Packed):
            return Packed(unpack(self._part(whole.bits, rank, position)), whole.dtype)
        part = whole.addressable_data(rank)
        if 0 in whole.shape:  # XLA gives it whole on every device
            empty = np.zeros((len(whole) // len(self._ranks), *whole.shape[1:]), whole.dtype)
            part = jax.device_put(empty, self._ranks[rank])
        if not self.program.outputs[position].shape:
            return jax.device_put(np.asarray(part)[0], part.sharding)
        return part


class Partitioned(Compiled):
    """A program whose weights are sharded. XLA splits the work, and adds the collectives."""

    sharing = ", partitioned as its weights are sharded"

    def __init__(
        self,
        name: str,
        program: Program,
        inputs: Sequence[int],
        outputs: Sequence[int],
        check_indices: bool,
        mesh: Mesh,
    ) -> None:
        super().__init__(name, program, program.nodes[0].device, inputs, outputs, check_indices)
        self.devices = tuple(map(DeviceRef.from_device, mesh.local_devices))
        self._mesh, self._on_host = mesh, False

    def bind(self, constants: Mapping[Value, Data]) -> None:
        self._known: list[object] = [constants.get(input.value) for input in self.program.inputs]

    def stand_in(self, weights: Mapping[Value, jax.ShapeDtypeStruct]) -> None:
        """Takes the types of its weights on another mesh, so that it can be compiled for that."""
        self._known = [weights.get(input.value) for input in self.program.inputs]
        self._mesh = next(filter(None, map(mesh_of, weights.values())))

    def _jit(self, variant: Variant) -> jax.stages.Wrapped:
        function = self.function(self._named(variant.sizes), variant.padded)
        return jax.jit(function, donate_argnums=self.donated, compiler_options=COMPILER_OPTIONS)

    def argument_types(self, sizes: Mapping[str, int]) -> list[object]:
        """Inputs are taken to be replicated. One that is split otherwise compiles again."""
        whole = NamedSharding(automatic(self._mesh), jax.P())
        types = jax.tree.map(lambda x: x.update(sharding=whole), super().argument_types(sizes))
        return [x if known is None else known for x, known in zip(types, self._known, strict=True)]

    def _execute(self, compiled: jax.stages.Wrapped, route: Route, values: Slots) -> Report | None:
        arguments = list(self._arguments(values))
        for position, known in enumerate(self._known):
            if known is None:
                arguments[position] = spread_over(self._mesh, arguments[position])
        with one_at_a_time:
            for position, bucket in route.pads.items():
                arguments[position] = _edges.padded(arguments[position], bucket, False)
                if self.device.is_cpu():
                    jax.block_until_ready(arguments[position])
            results, report = compiled(*arguments, *route.extra)
            for position, shape in route.crops.items():
                results[position] = _edges.cropped(results[position], shape, False)
            if self.device.is_cpu():
                jax.block_until_ready(results)
        return self._deliver(values, jax.tree.map(self._on_users_mesh, results), report)

    def _on_users_mesh(self, x: Array) -> Array:
        spec = x.sharding.spec if isinstance(x.sharding, NamedSharding) else None
        return x if spec is None else _viewed(x, NamedSharding(self._mesh, spec))


@functools.lru_cache(maxsize=16)
def automatic(mesh: Mesh) -> Mesh:
    """Returns a mesh of the same devices, on which XLA chooses each result's sharding."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def _viewed(x: Array, sharding: NamedSharding) -> Array:
    """Names the same parts anew. Across processes `jax.device_put` would copy them."""
    parts = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, sharding, parts)


def mesh_of(x: object) -> Mesh | None:
    sharding = getattr(x, "sharding", None)
    if isinstance(sharding, NamedSharding) and sharding.num_devices > 1:
        return cast(Mesh, sharding.mesh)
    return None


def spread_over(mesh: Mesh, x: Data) -> Stored:
    """Returns an array on a mesh's devices: split as it is already, and otherwise replicated."""

    def spread(array: Array) -> Array:
        if (own := mesh_of(array)) and array.sharding.device_set == set(mesh.devices.flat):
            spec = cast(NamedSharding, array.sharding).spec
            return _viewed(array, NamedSharding(automatic(own), spec))
        whole = NamedSharding(automatic(mesh), jax.P())
        return jax.make_array_from_process_local_data(whole, np.asarray(array), array.shape)

    return jax.tree.map(spread, x)
