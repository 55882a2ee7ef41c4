"""Each op gives on a GPU what it gives on a CPU, where the rest of the suite checks it."""

import jax
import pytest

from tests.ops.batches import SAMPLES, in_batches, joined
from tests.support import assert_same

pytestmark = pytest.mark.exhaustive
NAMES = [name for name in SAMPLES if name != "transfer_to"]  # which names a CPU


@pytest.mark.parametrize("names", in_batches(NAMES, 4), ids=lambda names: f"from {names[0]}")
def test_a_gpu_agrees_with_a_cpu(names, request):
    call, arrays = joined(names)

    def on(device):
        with jax.enable_x64(True), jax.default_device(device):
            return jax.block_until_ready(jax.jit(lambda *xs: call(*xs))(*arrays))

    wanted = on(jax.devices("cpu")[0])
    request.getfixturevalue("as_on_a_gpu")
    for name, results in on(jax.devices()[0]).items():
        for got, want in zip(results, wanted[name], strict=True):
            # Each platform has its own approximations of the special functions. TF32 errs by 5e-4.
            assert_same(got, want, rtol=1e-4, atol=1e-5, where=name)
