"""The ways to carry out a custom call on arrays, and the choice among them."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._kit.dtypes import is_inexact, precision
from maxjax._kit.packed import Packed, Stored, in_form_of, pack, unpack
from maxjax._kit.portable import exporting
from maxjax._kit.shapes import is_static, show
from maxjax._types.arrays import Shaped
from maxjax.custom._cuda import cuda_obstacle
from maxjax.custom._refs import run_kernel
from maxjax.custom._registry import Function, Registration, keywords_for
from maxjax.errors import ArgumentError, DeviceError, DTypeError, ShapeError, UsageError, blame

_warned: weakref.WeakSet[Registration] = weakref.WeakSet()


def any_64_bit(dtypes: Iterable[np.dtype]) -> bool:
    return any(dtype.itemsize >= 8 and dtype != np.complex64 for dtype in dtypes)


def as_list(result: object) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _true_float32() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which float32 products use full precision.

    On a GPU, a float32 product is TF32 unless told otherwise, in Triton as in XLA.
    """
    return jax.default_matmul_precision("highest") if precision() else contextlib.nullcontext()


@dataclass(frozen=True)
class Launch:
    """One call, but for its operands.

    Each way to run it takes the operands, of which those in `writes` may be `Packed`, and gives
    their new values, in the same form, and then the outputs.
    """

    registration: Registration
    outputs: Sequence[jax.ShapeDtypeStruct]
    parameters: Mapping[str, object]
    writes: tuple[int, ...] = ()
    x64: bool = False  # whether the user's functions are traced with 64-bit types on

    def validate(self, operands: Sequence[Stored]) -> None:
        if self.registration.validate:
            self.registration.validate(*map(unpack, operands), **self.parameters)

    def kernel(self, platform: str, *, interpret: bool = False) -> Function | None:
        """Returns the kernel that is written for a platform, compiled or interpreted."""
        if self.registration.kernel:
            return functools.partial(self._on_refs, interpret) if platform == "cuda" else None
        launcher = self.registration.launchers.get(platform)
        if launcher is None or (interpret and not keywords_for(launcher, interpret=True)):
            return None
        return functools.partial(self._on_arrays, launcher, interpret)

    @functools.cached_property
    def reference(self) -> Function | None:
        reference = self.registration.reference
        return reference and functools.partial(self._on_arrays, reference, False)

    def run(self, operands: Sequence[Stored], on_gpu: bool) -> list[Stored]:
        chosen = self._choose(operands, on_gpu)
        if self.registration.gradient:
            return self.with_gradient(chosen)(*operands)
        if chosen is self.reference or not (self.reference or self.registration.kernel):
            return chosen(*operands)  # JAX differentiates it if it can
        differentiable = jax.custom_jvp(lambda *operands: chosen(*operands))
        differentiable.defjvp(self._jvp)
        return differentiable(*operands)

    def _choose(self, operands: Sequence[Stored], on_gpu: bool) -> Function:
        """Returns the device's kernel if it fits, else the reference, else the interpreter."""
        interpreter = self.kernel("cuda", interpret=True) or self.kernel("cpu", interpret=True)
        fallback = self.reference or interpreter
        try:
            return self._native(operands, "cuda" if on_gpu else "cpu", fallback)
        except NotImplementedError as error:
            obstacle = str(error)
        if fallback is None:
            raise DeviceError(
                f"it cannot run on this device: {obstacle}\n"
                "Register a reference, or give the launcher an `interpret` keyword."
            )
        if on_gpu and not self.reference and self.registration not in _warned:
            _warned.add(self.registration)
            warnings.warn(
                f"{self.registration.name}: running in the Pallas interpreter, which is slow: "
                f"{obstacle}\nRegister a reference, or see the manual's GPU backends.",
                stacklevel=3,
            )
        return fallback

    def _native(
        self, operands: Sequence[Stored], platform: str, fallback: Function | None
    ) -> Function:
        """Returns a platform's own kernel, or declines the call as a launcher does."""
        kernel = self.kernel(platform)
        if kernel is None:
            raise NotImplementedError(f"it has no kernel for {platform}.")
        if platform == "cpu":
            jax.eval_shape(kernel, *operands)
            return kernel
        if not all(is_static(size) for x in (*operands, *self.outputs) for size in x.shape):
            raise NotImplementedError("its sizes are not static.")
        if exporting.get():
            raise NotImplementedError("a saved model has to run on a CPU too.")
        # A user's jit or an export may be for a CPU after all.
        either = functools.partial(lax.platform_dependent, cuda=kernel, default=fallback)
        chosen = either if fallback else kernel
        if (obstacle := cuda_obstacle(kernel, operands, chosen)) is not None:
            raise NotImplementedError(str(obstacle).partition("\n")[0])
        return chosen

    def _on_refs(self, interpret: bool, *operands: Stored) -> list[Stored]:
        with jax.enable_x64(self.x64), _true_float32():
            return self._in_forms(operands, run_kernel(self, operands, interpret))

    def _on_arrays(self, function: Function, interpret: bool, *operands: Stored) -> list[Stored]:
        takes_bits = self.registration.moves_only and not self.outputs
        as_bits = {x.dtype for x in operands if takes_bits and isinstance(x, Packed)}
        arrays = [
            jax.tree.leaves(pack(x))[0] if x.dtype in as_bits else unpack(x) for x in operands
        ]
        supplied = keywords_for(function, out_types=list(self.outputs), interpret=interpret)
        with jax.enable_x64(self.x64), _true_float32():
            results = as_list(function(*arrays, **{**supplied, **self.parameters}))
            return self._in_forms(operands, self._checked(results, arrays, function))

    def _in_forms(self, operands: Sequence[Stored], results: list[Array]) -> list[Stored]:
        """Gives each updated operand the form that it came in. In another dtype, it is bits."""
        updated = [
            in_form_of(old, new if new.dtype == old.dtype else Packed(new, old.dtype))
            for old, new in zip((operands[i] for i in self.writes), results, strict=False)
        ]
        return [*updated, *results[len(updated) :]]

    def _checked(self, results: list[Any], operands: list[Array], function: Function) -> list[Any]:
        source = "the reference" if function is self.registration.reference else "the kernel"
        needed: dict[str, Shaped] = {f"values[{i}]": operands[i] for i in self.writes}
        needed |= {f"out_types[{i}]": output for i, output in enumerate(self.outputs)}
        if len(results) != len(needed):
            raise ArgumentError(
                f"{source} gives {len(results)} results, but the call needs {len(needed)}: "
                f"{show(needed)}."
            )
        results = list(map(jnp.asarray, results))
        for x, (name, like) in zip(results, needed.items(), strict=True):
            if (x.shape, x.dtype) != (like.shape, like.dtype):
                raise (DTypeError if x.shape == like.shape else ShapeError)(
                    f"{name} is {like.dtype}{show(like.shape)}, but {source} gives "
                    f"{x.dtype}{show(x.shape)}."
                )
        return results

    def _jvp(self, operands: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, ...]:
        if self.reference is None:
            error = UsageError("it has no derivative.\nRegister it with a gradient or a reference.")
            raise blame(error, self.registration.name)
        return jax.jvp(self.reference, operands, tangents)

    def with_gradient(self, run: Function) -> Function:
        differentiable = jax.custom_vjp(lambda *operands: run(*operands))
        differentiable.defvjp(lambda *operands: (run(*operands), operands), self._pull_back)
        return differentiable

    def _pull_back(self, operands: Sequence[Array], cotangents: list[Array]) -> tuple[Any, ...]:
        assert self.registration.gradient
        with _true_float32():
            given = self.registration.gradient(*operands, *cotangents, **self.parameters)
        gradients = as_list(given)
        shapes = [None if g is None else jnp.shape(g) for g in gradients]
        pairs = zip(shapes, operands, strict=False)
        if len(shapes) != len(operands) or any(s not in (None, x.shape) for s, x in pairs):
            error = ShapeError(
                f"its gradient must give None or an array for each operand, of shapes "
                f"{[x.shape for x in operands]}, got {shapes}."
            )
            raise blame(error, self.registration.name)
        return tuple(
            None if g is None or not is_inexact(x.dtype) else jnp.asarray(g, x.dtype)
            for g, x in zip(gradients, operands, strict=True)
        )
