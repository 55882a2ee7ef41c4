"""The ops that give a value a new home, dtype or names for its sizes, and change nothing else."""

from collections.abc import Sequence

import jax
from jax import Array, lax

from maxjax._kit.op import Op, Spec, Statics
from maxjax._kit.padding import fit
from maxjax._kit.ranks import SEND
from maxjax._kit.roles import DeviceLike, DTypeLike, Exact, Operand, Sizes
from maxjax._kit.shapes import show
from maxjax._kit.sizes import may_equal
from maxjax._kit.traits import PARALLEL, RESHAPES, VIEW
from maxjax._types.arrays import Shaped
from maxjax._types.device import DeviceRef, jax_device
from maxjax._types.dim import Length
from maxjax.errors import ShapeError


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


def rebind_error(actual: Sequence[Length], declared: Sequence[Length], message: str) -> ShapeError:
    problem = f"x has shape {show(actual)}, not {show(declared)}"
    return ShapeError(f"{problem}: {message}" if message else f"{problem}.")


def _rebind_rule(x: Shaped, shape: tuple[Length, ...], message: str) -> Spec:
    if not all(map(may_equal, x.shape, shape)):
        raise rebind_error(x.shape, shape, message)
    return Spec(shape, x.dtype)


def _rebind(x: Operand, shape: Sizes, message: str) -> Array:
    return lax.reshape(fit(x, shape), _rebind_rule(x, shape, message).shape)


NEEDS_FULL_LENGTH = "this call needs a slice at its full length."

rebinding = Op(_rebind, "rebind", _rebind_rule, RESHAPES, id="rebind")
copy = Op(_copy, "copy", axes=VIEW, rowwise=True, id="copy")
convert = Op(_convert, "cast", axes=PARALLEL, rowwise=True, id="convert")
transfer = Op(
    _transfer, "transfer_to", _transfer_rule, VIEW, spans_devices=True, on_axis=_send, id="transfer"
)
