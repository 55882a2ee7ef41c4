"""The ops that give a value a new home or dtype, and change nothing else."""

import jax
from jax import Array

from maxjax._kit.op import Op, Spec, Statics
from maxjax._kit.ranks import SEND
from maxjax._kit.roles import DeviceLike, DTypeLike, Exact
from maxjax._kit.traits import PARALLEL, VIEW
from maxjax._types.device import DeviceRef, jax_device


def _copy(x: Exact, device: DeviceLike | None = None) -> Array:
    return x


def _convert(x: Exact, dtype: DTypeLike) -> Array:
    return x.astype(dtype)


def _transfer(x: Exact, target: DeviceRef) -> Array:
    return jax.device_put(x, jax_device(target), may_alias=False)


def _transfer_rule(x: Spec, target: DeviceRef) -> Spec:
    return x._replace(device=target)


def _send(ranks: tuple[DeviceRef, ...], x: Spec, target: DeviceRef) -> tuple[Op, Statics]:
    return SEND, (1, ranks.index(x.device), ranks.index(target))


copy = Op(_copy, "copy", axes=VIEW, rowwise=True, id="copy")
convert = Op(_convert, "cast", axes=PARALLEL, rowwise=True, id="convert")
transfer = Op(
    _transfer, "transfer_to", _transfer_rule, VIEW, spans_devices=True, on_axis=_send, id="transfer"
)
