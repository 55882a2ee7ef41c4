"""The ways to carry out a custom call on arrays, and the choice among them."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from maxjax._kit.dtypes import is_inexact, precision
from maxjax._kit.packed import Packed, in_form_of, pack, unpack
from maxjax._kit.portable import exporting
from maxjax._kit.shapes import is_static, show
from maxjax.custom._cuda import try_for_cuda
from maxjax.custom._refs import run_kernel
from maxjax.custom._registry import Function, Registration, keywords_for
from maxjax.errors import ArgumentError, DeviceError, DTypeError, ShapeError, UsageError, blame

_warned: weakref.WeakSet[Registration] = weakref.WeakSet()


def is_64_bit(dtype: np.dtype) -> bool:
    return dtype.itemsize >= 8 and dtype != np.complex64


def as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


@contextlib.contextmanager
def _true_float32() -> Iterator[None]:
    """On a GPU, a float32 product is TF32 unless told otherwise, in Triton as in XLA."""
    with jax.default_matmul_precision("highest") if precision() else contextlib.nullcontext():
        yield


@dataclass(frozen=True)
class Launch:
    """One call, but for its operands.

    Each way to run it takes the operands, of which those in `writes` may be `Packed`, and gives
    their new values, in the same form, and then the outputs.

    Attributes:
        x64: Whether the user's functions are traced with 64-bit types on.
    """

    registration: Registration
    outputs: Sequence[jax.ShapeDtypeStruct]
    parameters: Mapping[str, Any]
    writes: tuple[int, ...]
    x64: bool

    def validate(self, operands: Sequence[Any]) -> None:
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

    def reference(self) -> Function | None:
        reference = self.registration.reference
        return reference and functools.partial(self._on_arrays, reference, False)

    def run(self, operands: Sequence[Any], on_gpu: bool) -> list[Any]:
        """Uses the device's kernel if it fits, else the reference, else the interpreter."""
        reference = self.reference()
        interpreter = self.kernel("cuda", interpret=True) or self.kernel("cpu", interpret=True)
        anywhere = reference or interpreter
        kernel, obstacle = (
            self._cuda_kernel(operands, anywhere) if on_gpu else self._cpu_kernel(operands)
        )
        chosen = kernel or anywhere
        if chosen is None:
            raise DeviceError(
                f"it cannot run on this device: {obstacle}\n"
                "Register a reference, or give the launcher an `interpret` keyword."
            )
        if on_gpu and chosen is interpreter and self.registration not in _warned:
            _warned.add(self.registration)
            warnings.warn(
                f"{self.registration.name}: running in the Pallas interpreter, which is slow: "
                f"{obstacle}\nRegister a reference, or see the manual's GPU backends.",
                stacklevel=2,
            )

        if self.registration.gradient:
            return self.with_gradient(chosen)(*operands)
        if chosen is reference or not (reference or self.registration.kernel):
            return chosen(*operands)  # JAX knows best whether it has a derivative
        differentiable = jax.custom_jvp(lambda *operands: chosen(*operands))
        differentiable.defjvp(functools.partial(self._jvp, reference))
        return differentiable(*operands)

    def _cpu_kernel(self, operands: Sequence[Any]) -> tuple[Function | None, str]:
        kernel = self.kernel("cpu")
        if kernel is None:
            return None, "it has no kernel for cpu."
        try:
            jax.eval_shape(kernel, *operands)
        except NotImplementedError as error:
            return None, str(error)
        return kernel, ""

    def _cuda_kernel(
        self, operands: Sequence[Any], anywhere: Function | None
    ) -> tuple[Function | None, str]:
        kernel = self.kernel("cuda")
        if kernel is None:
            return None, "it has no kernel for cuda."
        if not all(is_static(size) for x in (*operands, *self.outputs) for size in x.shape):
            return None, "its sizes are not static."
        if exporting.get():
            return None, "a saved model has to run on a CPU too."
        chosen = kernel
        if anywhere:  # a user's jit or an export may be for a CPU after all
            chosen = functools.partial(lax.platform_dependent, cuda=kernel, default=anywhere)
        try:
            try_for_cuda(kernel, operands)
            jax.eval_shape(lambda: chosen(*operands))  # here, with the user's mesh
        except Exception as error:  # backends decline with all kinds; a bug fails the fallback too
            return None, str(error).partition("\n")[0]
        return chosen, ""

    def _on_refs(self, interpret: bool, *operands: Any) -> list[Any]:
        with jax.enable_x64(self.x64), _true_float32():
            results = run_kernel(
                self.registration, operands, self.outputs, self.parameters, self.writes, interpret
            )
        return self._in_forms(operands, results)

    def _on_arrays(self, function: Function, interpret: bool, *operands: Any) -> list[Any]:
        as_bits = {x.dtype for x in operands if isinstance(x, Packed)}
        if not self.registration.moves_only or self.outputs:
            as_bits = set()
        arrays = [
            jax.tree.leaves(pack(x))[0] if x.dtype in as_bits else unpack(x) for x in operands
        ]
        supplied = keywords_for(function, out_types=list(self.outputs), interpret=interpret)
        with jax.enable_x64(self.x64), _true_float32():
            results = as_list(function(*arrays, **{**supplied, **self.parameters}))
            results = self._checked(results, arrays, function)
        for index, position in enumerate(self.writes):
            if operands[position].dtype in as_bits:
                results[index] = Packed(results[index], operands[position].dtype)
        return self._in_forms(operands, results)

    def _in_forms(self, operands: Sequence[Any], results: list[Any]) -> list[Any]:
        updated = [in_form_of(operands[i], x) for i, x in zip(self.writes, results, strict=False)]
        return [*updated, *results[len(updated) :]]

    def _checked(self, results: list[Any], operands: list[Any], function: Function) -> list[Any]:
        source = "the reference" if function is self.registration.reference else "the kernel"
        needed = {f"values[{i}]": operands[i] for i in self.writes}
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

    def _jvp(self, reference: Function | None, operands: Any, tangents: Any) -> Any:
        if reference is None:
            error = UsageError("it has no derivative.\nRegister it with a gradient or a reference.")
            blame(error, self.registration.name, overrule=True)
            raise error
        return jax.jvp(reference, operands, tangents)

    def with_gradient(self, run: Function) -> Function:
        differentiable = jax.custom_vjp(lambda *operands: run(*operands))
        differentiable.defvjp(lambda *operands: (run(*operands), operands), self._pull_back)
        return differentiable

    def _pull_back(self, operands: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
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
            blame(error, self.registration.name, overrule=True)
            raise error
        return tuple(
            None if g is None or not is_inexact(x.dtype) else jnp.asarray(g, x.dtype)
            for g, x in zip(gradients, operands, strict=True)
        )
