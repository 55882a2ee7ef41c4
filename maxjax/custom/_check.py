"""Tests a kernel against its reference, and for CUDA, on any machine."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxjax._kit.dtypes import is_inexact
from maxjax._kit.shapes import is_tensor
from maxjax._types.device import DeviceRef, accelerator_count, jax_device
from maxjax.custom._calls import OutType, with_scalars_typed
from maxjax.custom._cuda import try_for_cuda
from maxjax.custom._extensions import CustomExtensionsType, load_extensions
from maxjax.custom._forms import Outputs, as_sequence, check_out_types, freeze_parameters, thaw
from maxjax.custom._refs import operands_written
from maxjax.custom._registry import Function, Registration, check_arguments, look_up
from maxjax.custom._running import Launch, as_list, is_64_bit
from maxjax.errors import MaxjaxError, UsageError, blame
from maxjax.tensor import Tensor


class KernelCheckError(MaxjaxError, AssertionError):
    """A kernel is wrong, or cannot be compiled."""


def check(
    name: str,
    values: Sequence[Any],
    out_types: Sequence[OutType] | None = None,
    parameters: Mapping[str, Any] | None = None,
    custom_extensions: CustomExtensionsType | None = None,
    *,
    reference: Function | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    cuda: bool = True,
) -> None:
    """Compares a kernel and its gradient with its reference on `values`, and lowers it for CUDA.

    The kernel runs in the interpreter, and also on a GPU if there is one. `values` do not change.

    Args:
        out_types: By default those of the reference's results. Give `[]` for a kernel on refs
            that only updates its operands.
        reference: Used in place of the registered one.
        rtol: The relative tolerance for floats. Like `atol`, by default it follows the dtype.
        cuda: Whether to lower for CUDA.

    Raises:
        AssertionError: If a result differs, or a GPU could not compile the kernel.

    Example:
        >>> from maxjax import custom
        >>> custom.check("maxjax.softmax", [np.ones((3, 100), np.float32)])
    """
    load_extensions(custom_extensions)
    registration = look_up(name)
    registration = dataclasses.replace(registration, reference=reference or registration.reference)
    try:
        if registration.reference is None:
            raise UsageError("it has no reference to compare with.\nPass one as reference=.")
        arrays = [
            np.asarray(Tensor(x) if is_tensor(x) else x)
            for x in with_scalars_typed(as_sequence("values", values))
        ]
        outputs = None if out_types is None else Outputs.of(check_out_types(out_types))
        dtypes = [*(x.dtype for x in arrays), *(outputs.dtypes if outputs else ())]
        with jax.enable_x64(jax.enable_x64.value or any(map(is_64_bit, dtypes))):
            launch = _launch(registration, arrays, outputs, thaw(freeze_parameters(parameters)))
            _check(launch, arrays, {"rtol": rtol, "atol": atol}, cuda)
    except MaxjaxError as error:
        blame(error, name, overrule=True)
        raise


def _launch(
    registration: Registration, arrays: list[Any], given: Outputs | None, parameters: dict[str, Any]
) -> Launch:
    writes = registration.writes
    if given is None:
        reference: Any = registration.reference
        results = as_list(jax.eval_shape(lambda *xs: reference(*xs, **parameters), *arrays))
        given = Outputs.of(results[len(writes or ()) :])
    outputs = given.structs()
    check_arguments(registration, len(arrays), len(outputs), parameters)
    if writes is None:
        writes = operands_written(registration, arrays, outputs, parameters)
    launch = Launch(registration, outputs, parameters, writes, jax.enable_x64.value)
    launch.validate(arrays)
    return launch


def _check(launch: Launch, arrays: list[Any], tolerances: dict[str, Any], cuda: bool) -> None:
    def run(function: Function, device: DeviceRef) -> list[Any]:
        return jax.jit(function)(*jax.device_put(arrays, jax_device(device)))

    cpu, reference, kernel = DeviceRef.CPU(), launch.reference(), launch.kernel("cuda")
    assert reference
    want = run(reference, cpu)
    for where, function in {
        "in the interpreter": launch.kernel("cuda", interpret=True),
        "on the CPU": launch.kernel("cpu"),
    }.items():
        if function:
            _compare(f"the kernel {where}", run(function, cpu), want, **tolerances)
    if launch.registration.gradient:
        given = run(_gradients(launch.with_gradient(reference)), cpu)
        _compare("the gradient", given, run(_gradients(reference), cpu), **tolerances)
    if not (cuda and kernel):
        return
    try:
        try_for_cuda(kernel, arrays)
    except Exception as error:
        raise KernelCheckError(
            f"the kernel does not compile for CUDA: {error}\n"
            "A GPU would use the reference: see the manual's GPU backends. "
            "To compare values only, pass cuda=False."
        ) from error
    if accelerator_count():
        _compare("the kernel on the GPU", run(kernel, DeviceRef.GPU()), want, **tolerances)


def _gradients(function: Function) -> Function:
    """Returns what gives a function's gradients for its float operands, at fixed cotangents."""

    def gradients(*operands: Any) -> list[Any]:
        results, pull_back = jax.vjp(function, *operands)
        draw = np.random.default_rng(0).standard_normal
        cotangents = [
            np.asarray(draw(x.shape), x.dtype)
            if is_inexact(x.dtype)
            else np.zeros(x.shape, jax.dtypes.float0)
            for x in results
        ]
        return [x for x in pull_back(cotangents) if x.dtype != jax.dtypes.float0]

    return gradients


def _compare(
    what: str, results: list[Any], expected: list[Any], rtol: float | None, atol: float | None
) -> None:
    for position, (got, want) in enumerate(zip(results, expected, strict=True)):
        got, want = np.asarray(got), np.asarray(want)
        try:
            if not is_inexact(want.dtype):
                np.testing.assert_array_equal(got, want)
                continue
            # Sums in another order differ by many units; narrow floats are rounded but once.
            default = float(jnp.finfo(want.dtype).eps) * (100 if want.dtype.itemsize > 2 else 2)
            wide = np.complex128 if want.dtype.kind == "c" else np.float64
            relative, absolute = (default if t is None else t for t in (rtol, atol))
            np.testing.assert_allclose(got.astype(wide), want.astype(wide), relative, absolute)
        except AssertionError as error:
            raise KernelCheckError(
                f"{what} differs from the reference's in result {position}.{error}"
            ) from None
