"""Looks rows up in a packed matrix, so that an embedding that is also a head is held once."""

import jax.numpy as jnp
from jax import Array

from maxjax._ir.program import Use
from maxjax._ir.rules import Rule, Site
from maxjax._kit.op import Op
from maxjax._kit.roles import Exact, Indices
from maxjax._kit.traits import SIZED, Arguments
from maxjax.ops._shared.coordinates import positions
from maxjax.ops._tuned.native.codes import PANEL
from maxjax.ops._tuned.native.layouts import FloatPanels, Panels
from maxjax.ops.gathering import gather


def _look_up(packed: Exact, layout: Panels, indices: Indices) -> Array:
    rows = positions(indices, layout.shape, 0).ravel()
    panels = layout.rows_of(jnp.take(packed, rows // PANEL, 0, mode="clip"))
    # A bad index is the count of rows. It reads past the panel, and so gets the fill value.
    lanes = jnp.where(rows < layout.outputs, rows % PANEL, PANEL)[:, None, None]
    found = jnp.take_along_axis(panels, lanes, 1, mode="fill")
    return found.reshape(*indices.shape, layout.shape[1])


def _of_a_packed_matrix(site: Site, input: Use, indices: Use, axis: int) -> Arguments | None:
    weight = site.weight(input)
    layout = weight and not weight.is_transposed and site.layouts.get(weight.value)
    if not (weight and isinstance(layout, Panels) and len(input.shape) == 2):
        return None
    if axis % 2 or (isinstance(layout, FloatPanels) and layout.axes[0]):
        return None
    return {"packed": site.packed(weight.value, layout), "layout": layout, "indices": indices}


_LOOK_UP = Op(
    _look_up,
    "gather",
    axes=SIZED,
    rowwise=True,
    takes_panels=True,
    indexed_size=lambda layout, **_: layout.outputs,
)
RULES = [Rule([gather], _of_a_packed_matrix, _LOOK_UP)]
