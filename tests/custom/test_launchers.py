"""The second form, the choice of what runs, gradients and `custom.check`."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from maxjax import DeviceRef, Tensor, custom
from maxjax import functional as F
from maxjax._kit.portable import exporting
from maxjax._types.defaults import setting
from maxjax.custom._cuda import lower_for_cuda
from maxjax.errors import DeviceError, DTypeError, ShapeError, UsageError
from tests.support import assert_same

pytestmark = pytest.mark.bulk

X = np.arange(128, dtype=np.float32)
CPU, GPU = DeviceRef.CPU(), DeviceRef.GPU()


def apply(name, x, device=CPU, **parameters):
    return F.custom(name, device, [x], [jax.ShapeDtypeStruct(x.shape, x.dtype)], parameters)[0]


def square_kernel(x_ref, out_ref):
    out_ref[...] = x_ref[...] * x_ref[...]


def square_launcher(x, *, out_types, interpret):
    return pl.pallas_call(square_kernel, out_shape=out_types, interpret=interpret)(x)


def test_a_cpu_runs_its_launcher_else_the_reference_else_the_interpreter():
    def on_cpu(x):
        if x.size < 8:
            raise NotImplementedError
        return x + 1

    custom.register_launcher("op")(square_launcher)
    assert_same(apply("op", X), X * X)
    custom.register_launcher("op", reference=lambda x: -x)(square_launcher)
    assert_same(apply("op", X), -X)
    custom.register_launcher("op", platform="cpu")(on_cpu)
    assert_same(apply("op", X), X + 1)
    assert_same(apply("op", X[:3]), -X[:3])


def test_a_launcher_that_cannot_run_here_says_so():
    custom.register_launcher("op")(lambda x: x)
    with pytest.raises(DeviceError, match="op: it cannot run on this device"):
        apply("op", X)


@pytest.mark.parametrize(
    ("launcher", "error", "match"),
    [
        (lambda x: x[:2], ShapeError, r"op: out_types\[0\] is float32\[128\], .* float32\[2\]"),
        (lambda x: x > 0, DTypeError, "op: .* gives bool"),
        (lambda x: (x, x), ValueError, "op: the kernel gives 2 results"),
        (lambda x, y: x, TypeError, "op: .*missing a required argument: 'y'"),
    ],
)
def test_results_must_match_out_types(launcher, error, match):
    custom.register_launcher("op", platform="cpu")(launcher)
    with pytest.raises(error, match=match):
        apply("op", X)


def gpu_gets_a_kernel(name, x):
    return "custom_call" in lower_for_cuda(lambda x: apply(name, x, GPU), [x]).as_text()


@pytest.mark.filterwarnings("error")
def test_a_gpu_gets_the_kernel_where_it_fits_and_else_the_reference():
    custom.register("op", block=128)(square_kernel)
    assert gpu_gets_a_kernel("op", X.repeat(3)[:300])
    custom.register("op", reference=jnp.square)(square_kernel)
    assert gpu_gets_a_kernel("op", X)
    assert not gpu_gets_a_kernel("op", X[:7])
    assert_same(jax.jit(lambda x: apply("op", x, GPU))(X), X * X)


def test_a_gpu_op_exports_for_both_platforms():
    custom.register("op", reference=jnp.square)(square_kernel)
    function = jax.jit(lambda x: apply("op", x, GPU))
    with setting(exporting, True):
        exported = jax.export.export(function, platforms=("cpu", "cuda"))(X)
    assert_same(exported.call(X), X * X)


def test_a_gpu_warns_once_of_the_interpreter():
    custom.register("op")(square_kernel)
    with pytest.warns(UserWarning, match="op: running in the Pallas interpreter"):
        assert not gpu_gets_a_kernel("op", X[:7])
    with warnings.catch_warnings(action="error"):
        gpu_gets_a_kernel("op", X[:5])


def test_a_gradient_is_used_with_its_parameters():
    def gradient(x, counts, cotangent, *, factor):
        return cotangent * counts * factor, None

    @custom.register("op", block=4, gradient=gradient)
    def weigh(x_ref, counts_ref, out_ref, *, factor):
        out_ref[...] = x_ref[...] * counts_ref[...] * factor

    def total(x):
        values = [x, jnp.arange(128)]
        return F.custom("op", None, values, [jax.ShapeDtypeStruct([128], "f4")], {"factor": 3})[
            0
        ].sum()

    assert_same(jax.jit(jax.vmap(jax.grad(total)))(X[None]), 3 * X[None])


@pytest.mark.parametrize("device", [CPU, GPU], ids=str)
def test_a_reference_gives_derivatives_of_any_order(device):
    custom.register("op", reference=jnp.square)(square_kernel)
    gradient = jax.grad(lambda x: apply("op", x, device).sum())
    got = jax.jit(lambda x: jax.jvp(gradient, [x], [jnp.ones(128)]))(X)
    assert_same(got, np.stack([2 * X, np.full(128, 2, "f4")]))


def test_a_missing_or_misshapen_gradient_is_an_error():
    with pytest.raises(UsageError, match="scale: it has no derivative"):
        jax.grad(lambda x: apply("scale", x).sum())(X)
    custom.register("op", gradient=lambda x, cotangent: cotangent[:2])(square_kernel)
    with pytest.raises(ShapeError, match="op: its gradient must give"):
        jax.grad(lambda x: apply("op", x).sum())(X)


def test_check_passes_a_right_kernel():
    custom.register("op", reference=jnp.square, gradient=lambda x, dy: 2 * x * dy)(square_kernel)
    custom.check("op", [Tensor(X)])
    total = Tensor(X)

    @custom.register("accumulate", block=128)
    def accumulate(x_ref, total_ref):
        total_ref[...] += x_ref[...]

    custom.check("accumulate", [X, total], [], reference=jnp.add)
    assert_same(total, X)


def test_check_finds_each_kind_of_fault():
    custom.register("op", reference=jnp.square)(square_kernel)
    with pytest.raises(AssertionError, match="op: the kernel in the interpreter differs"):
        custom.check("op", [X], reference=lambda x: x * x + 1e-3)
    with pytest.raises(AssertionError, match="op: the kernel does not compile for CUDA"):
        custom.check("op", [X[:7]])
    custom.check("op", [X[:7]], cuda=False)
    custom.register("op", reference=jnp.square, gradient=lambda x, dy: x * dy)(square_kernel)
    with pytest.raises(AssertionError, match="op: the gradient differs"):
        custom.check("op", [X])
    with pytest.raises(UsageError, match="scale: it has no reference"):
        custom.check("scale", [X])
