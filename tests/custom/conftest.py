import pytest

from maxjax import custom
from maxjax.custom import _registry


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """Gives each test its own registry, with a few kernels in it."""
    monkeypatch.setattr(_registry, "_registrations", dict(_registry._registrations))

    @custom.register("scale", block=(8,))
    def scale(x_ref, out_ref, *, factor=2):
        out_ref[...] = x_ref[...] * factor

    @custom.register("sum_and_max")
    def sum_and_max(x_ref, y_ref, sum_ref, max_ref):
        sum_ref[...] = x_ref[...] + y_ref[...]
        max_ref[...] = x_ref[...].max()

    @custom.register("accumulate", block=(4,))
    def accumulate(x_ref, total_ref):
        total_ref[...] += x_ref[...]

    @custom.register("swap_row")
    def swap_row(table_ref, row_ref, index_ref, old_ref):
        old_ref[...] = table_ref[index_ref[...]]
        table_ref[index_ref[...]] = row_ref[...]
