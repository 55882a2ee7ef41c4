"""Tests a kernel against its reference, and for CUDA, on any machine."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._kit.dtypes import is_inexact
from maxjax._kit.shapes import is_tensor
from maxjax._types.device import DeviceRef, accelerator_count, jax_device
from maxjax.custom import _forms
from maxjax.custom._calls import with_scalars_typed
from maxjax.custom._cuda import cuda_obstacle
from maxjax.custom._extensions import CustomExtensionsType, load_extensions
from maxjax.custom._forms import Outputs, OutType, as_sequence, freeze_parameters, thaw
from maxjax.custom._refs import operands_written
from maxjax.custom._registry import Function, Keywords, Registration, check_arguments, look_up
from maxjax.custom._running import Launch, any_64_bit, as_list
from maxjax.errors import MaxjaxError, UsageError, blame
from maxjax.tensor import Tensor


class KernelCheckError(MaxjaxError, AssertionError):
    """A kernel is wrong, or cannot be compiled."""


def check(
    name: str,
    values: Sequence[object],
    out_types: Sequence[OutType] | None = None,
    parameters: Mapping[str, object] | None = None,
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
        typed: Sequence[Any] = with_scalars_typed(as_sequence("values", values))
        arrays = [np.asarray(Tensor(x) if is_tensor(x) else x) for x in typed]
        outputs = None if out_types is None else Outputs.of(_forms.check_out_types(out_types))
        dtypes = [*(x.dtype for x in arrays), *(outputs.dtypes if outputs else ())]
        with jax.enable_x64(jax.enable_x64.value or any_64_bit(dtypes)):
            launch = _launch(registration, arrays, outputs, thaw(freeze_parameters(parameters)))
            _check(launch, arrays, functools.partial(_compare, rtol=rtol, atol=atol), cuda)
    except MaxjaxError as error:
        raise blame(error, name, overrule=True)  # noqa: B904


def _launch(
    registration: Registration, arrays: list[Any], given: Outputs | None, parameters: Keywords
) -> Launch:
    reference, writes = registration.reference, registration.writes
    if given is None:
        assert reference
        results = as_list(jax.eval_shape(lambda *xs: reference(*xs, **parameters), *arrays))
        given = Outputs.of(results[len(writes or ()) :])
    outputs = given.structs()
    check_arguments(registration, len(arrays), len(outputs), parameters)
    if writes is None:
        writes = operands_written(Launch(registration, outputs, parameters), arrays)
    launch = Launch(registration, outputs, parameters, writes, jax.enable_x64.value)
    launch.validate(arrays)
    return launch


def _check(launch: Launch, arrays: list[np.ndarray], compare: Function, cuda: bool) -> None:
    def run(function: Function, device: DeviceRef | None = None) -> list[Array]:
        return jax.jit(function)(*jax.device_put(arrays, jax_device(device or DeviceRef.CPU())))

    reference, kernel = launch.reference, launch.kernel("cuda")
    assert reference
    want = run(reference)
    if interpreted := launch.kernel("cuda", interpret=True):
        compare("the kernel in the interpreter", run(interpreted), want)
    if on_cpu := launch.kernel("cpu"):
        compare("the kernel on the CPU", run(on_cpu), want)
    if launch.registration.gradient:
        given = run(functools.partial(_gradients, launch.with_gradient(reference)))
        compare("the gradient", given, run(functools.partial(_gradients, reference)))
    if not (cuda and kernel):
        return
    if (obstacle := cuda_obstacle(kernel, arrays)) is not None:
        raise KernelCheckError(
            f"the kernel does not compile for CUDA: {obstacle}\n"
            "A GPU would use the reference: see the manual's GPU backends. "
            "To compare values only, pass cuda=False."
        ) from obstacle
    if accelerator_count():
        compare("the kernel on the GPU", run(kernel, DeviceRef.GPU()), want)


def _gradients(function: Function, *operands: Array) -> list[Array]:
    """Returns a function's gradients for its float operands, at fixed cotangents."""
    results, pull_back = jax.vjp(function, *operands)
    draw, float0 = np.random.default_rng(0).standard_normal, jax.dtypes.float0
    cotangents = [
        np.asarray(draw(x.shape), x.dtype) if is_inexact(x.dtype) else np.zeros(x.shape, float0)
        for x in results
    ]
    return [x for x in pull_back(cotangents) if x.dtype != float0]


def _compare(
    what: str, results: list[Array], expected: list[Array], rtol: float | None, atol: float | None
) -> None:
    for position, pair in enumerate(zip(results, expected, strict=True)):
        got, want = map(np.asarray, pair)
        try:
            if not is_inexact(want.dtype):
                np.testing.assert_array_equal(got, want)
                continue
            # The order of a sum moves it by many eps. Narrow floats are only rounded at the end.
            default = float(jnp.finfo(want.dtype).eps) * (100 if want.dtype.itemsize > 2 else 2)
            wide = np.complex128 if want.dtype.kind == "c" else np.float64
            relative, absolute = (default if t is None else t for t in (rtol, atol))
            np.testing.assert_allclose(got.astype(wide), want.astype(wide), relative, absolute)
        except AssertionError as error:
            raise KernelCheckError(
                f"{what} differs from the reference's in result {position}.{error}"
            ) from None
