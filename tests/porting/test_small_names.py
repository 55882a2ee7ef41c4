import asyncio

import jax
import numpy as np
import pytest

from maxjax import DType, Tensor, driver, profiler, support
from maxjax.experimental.nn import norm

pytestmark = pytest.mark.bulk


def test_device_specs():
    present, absent = driver.DeviceSpec.cpu(), driver.DeviceSpec.accelerator(99)
    assert driver.load_devices([present]) == [driver.CPU()]
    assert driver.devices_exist(driver.scan_available_devices())
    assert not driver.devices_exist([present, absent])
    with pytest.raises(ValueError, match="no device gpu:99"):
        driver.load_devices([absent])
    stats = driver.CPU().stats
    assert 0 < stats["free_memory"] <= stats["total_memory"]


def test_a_buffer_from_a_file(tmp_path):
    np.arange(5, dtype=np.int32).tofile(tmp_path / "data")
    buffer = driver.Buffer.mmap(tmp_path / "data", DType.int32, [2, 2], offset=4)
    assert buffer.to_numpy().tolist() == [[1, 2], [3, 4]]


def test_support():
    assert [support.math.ceildiv(n, 3) for n in (6, 7)] == [2, 3]
    assert support.algorithm.flatten2d([[1], [], [2, 3]]) == [1, 2, 3]


def test_norm_functions():
    x, ones = Tensor([[2, -2]]), Tensor.ones([2])
    assert norm.rms_norm(x, ones, eps=12.0).tolist() == [[0.5, -0.5]]
    assert norm.layer_norm.layer_norm(x, ones, ones, 12.0, True).tolist() == [[1.5, 0.5]]
    assert norm.group_norm.group_norm(x, ones, ones, 1, 12.0).tolist() == [[1.5, 0.5]]


def test_spans_show_in_a_profile(tmp_path):
    @profiler.traced
    def decorated():
        return 1

    @profiler.traced(message="awaited")
    async def later():
        return 2

    with jax.profiler.trace(tmp_path), profiler.Tracer("first") as tracer:
        tracer.next("second")
        assert (decorated(), asyncio.run(later())) == (1, 2)
    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    names = {x.name for plane in profile.planes for line in plane.lines for x in line.events}
    assert names >= {"first", "second", "decorated", "awaited"}
