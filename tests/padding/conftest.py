import jax.numpy as jnp
import numpy as np
import pytest

from maxjax.engine import _edges


@pytest.fixture(autouse=True)
def _poison_in_the_padding(monkeypatch):
    """Tails hold NaN, infinities, huge integers of both signs, and True."""

    def poison(shape, dtype):
        if jnp.issubdtype(dtype, jnp.inexact):
            values = [np.nan, np.inf, -np.inf, 3e4, np.nan]
        elif dtype == np.bool_:
            values = [True, True, False]
        else:
            values = [np.iinfo(dtype).max, np.iinfo(dtype).min, 1]
        return np.resize(np.array(values).astype(dtype), shape)

    monkeypatch.setattr(_edges, "_blank", poison)
