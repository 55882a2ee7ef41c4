"""Makes the module that a checkpoint describes, and gives each device its share of the weights."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from maxjax import functional as F
from maxjax import nn, random
from maxjax._checkpoints.stored import StoredTensor
from maxjax._graph.cursor import Cursor
from maxjax._kit.op import Spec
from maxjax._kit.weights import check_weight, listed
from maxjax._types.device import DeviceRef
from maxjax._types.quantization import QuantizationEncoding, expanded_shape
from maxjax.dtype import DType
from maxjax.errors import UnsupportedError
from maxjax.models._checkpoint import Checkpoint, changed
from maxjax.models._config import Config
from maxjax.models._decoder import Decoder, SplitDecoder
from maxjax.nn._quantizable import quantizable_layers, set_weight
from maxjax.tensor import Tensor, default_device, default_dtype

FLOATS = DType.float32, DType.bfloat16, DType.float16

# Devices share these by their outputs, and these by their inputs. Each holds all of the others.
# A bias that is added to a sum counts as split too: the first device's share is all of it.
_BY_OUTPUTS = re.compile(r"(.*\.)?(embed_tokens|lm_head|(q|k|v|gate|up)_proj)\.weight")
_BY_INPUTS = re.compile(r".*\.((o|down)_proj\.weight|bias)|lm_head\.bias")


class Recipe(NamedTuple):
    """All that a model is made from, but its devices."""

    checkpoint: Checkpoint
    dtype: DType | None
    encoding: QuantizationEncoding | None
    cache_tokens: int | None

    @property
    def stored_dtype(self) -> DType:
        """That of the floats among the weights, as the embedding or the configuration has it."""
        _, tensors, _, named = self.checkpoint
        first = (tensors or {}).get("embed_tokens.weight")
        name = first.dtype.name if first else named or "bfloat16"  # as nearly all checkpoints are
        return self.dtype or next((x for x in FLOATS if x.name == name), DType.float32)

    def working_dtype(self, device: DeviceRef) -> DType:
        """A CPU computes in float32 whatever it reads, so rounding there would only lose."""
        return DType.float32 if device.is_cpu() else self.stored_dtype

    def without_files(self) -> "Recipe":
        """Returns one that keeps no file open, and serves only for `build(is_lazy=True)`."""
        if (tensors := self.checkpoint.tensors) is not None:
            empty = functools.partial(np.empty, 0)
            tensors = {name: dataclasses.replace(x, read=empty) for name, x in tensors.items()}
        return self._replace(checkpoint=self.checkpoint._replace(tensors=tensors))

    def build(self, devices: Sequence[DeviceRef], *, is_lazy: bool) -> Decoder | SplitDecoder:
        """A lazy module has the types of the weights, and reads none."""
        config, tensors, _, _ = self.checkpoint
        parts, states = [self._lazy(config, devices[0])], [tensors or {}]
        self._check(parts[0])
        if len(devices) > 1:
            share = _share_of(config, len(devices), self._block())
            parts = [self._lazy(share, device) for device in devices]
            states = [dict(_shares(tensors or {}, x, i)) for i, x in enumerate(parts)]
        total = sum(x.nbytes for state in states for x in state.values())
        options = {"unit": "B", "unit_scale": True, "leave": False, "disable": is_lazy or None}
        with tqdm(desc="loading", total=total, **options) as bar:  # type: ignore[call-overload]
            for part, state in zip(parts, states, strict=True):
                self._give_types(part, state, is_lazy)
                if not is_lazy:
                    part.load_state_dict(
                        Cursor({k: _watched(x, bar) for k, x in state.items()}, {})
                    )
        return parts[0] if len(parts) == 1 else SplitDecoder(config, parts)

    def _lazy(self, config: Config, device: DeviceRef) -> Decoder:
        key = np.zeros(2, np.uint32)  # its draws are never made, and must not move the user's on
        with (
            F.lazy(),
            default_dtype(self.stored_dtype),
            default_device(device),
            random.using_key(key),
        ):
            return Decoder(config, self.working_dtype(device))

    def _check(self, whole: Decoder) -> None:
        parameters, (_, tensors, sources, _) = dict(whole.parameters), self.checkpoint
        if unread := sorted(sources.get(x, x) for x in tensors or () if x not in parameters):
            raise UnsupportedError(f"the model has tensors that are not applied: {listed(unread)}.")
        for name, x in (tensors or {}).items():
            needed = Spec(tuple(map(int, parameters[name].shape)), x.dtype)
            given = Spec(expanded_shape(x.shape, x.encoding), x.dtype)
            check_weight(sources.get(name, name), given, needed)

    def _block(self) -> int:
        """Returns how many inputs of a matrix must stay together on a device."""
        split = (
            x for name, x in (self.checkpoint.tensors or {}).items() if _BY_INPUTS.fullmatch(name)
        )
        encodings = {self.encoding, *(x.encoding for x in split)}
        return math.lcm(*(x.elements_per_block for x in encodings if x))

    def _give_types(
        self, module: Decoder, state: Mapping[str, StoredTensor], is_lazy: bool
    ) -> None:
        """Makes each parameter of the type that it is to have, since loading converts to that."""
        kept = {x.dtype: x for x in FLOATS if self.dtype is None}
        typed: dict[Tensor, Tensor] = {}  # so that tied parameters stay tied

        def retyped(name: str, x: Tensor) -> Tensor:
            dtype = kept.get(state[name].dtype, x.dtype) if name in state else x.dtype
            return typed.setdefault(x, x.cast(dtype) if dtype != x.dtype else x)

        with F.lazy():
            module.apply_to_parameters(retyped)
            if self.encoding:  # a router is small, and a rounding there changes the experts
                nn.quantize(
                    module, self.encoding, where=lambda x: not x.endswith("mlp.gate.weight")
                )
            blocks: dict[int, tuple[Tensor, QuantizationEncoding | None]] = {}
            layers = [(name, x, x.weight) for name, x in quantizable_layers(module) if is_lazy]
            for name, layer, weight in layers:
                if (stored := state.get(name)) and stored.encoding:
                    blank = Tensor.zeros(stored.shape, dtype=DType.uint8, device=module.devices[0])
                    blocks[id(weight)] = blank, stored.encoding
                if id(weight) in blocks:
                    set_weight(layer, *blocks[id(weight)])


def _share_of(config: Config, count: int, block: int) -> Config:
    """Returns the sizes of one of `count` equal shares, of whole groups of heads and blocks."""

    def share(size: int, step: int) -> int:
        return -(-size // (count * step)) * step

    group = config.heads // config.key_heads
    key_heads = share(config.key_heads, block // math.gcd(block, group * config.head_dim))
    return dataclasses.replace(
        config,
        vocabulary=share(config.vocabulary, 1),
        heads=key_heads * group,
        key_heads=key_heads,
        units=share(config.units, block),
        expert_units=share(config.expert_units, block),
    )


def _shares(
    tensors: Mapping[str, StoredTensor], part: Decoder, number: int
) -> Iterator[tuple[str, StoredTensor]]:
    parameters = dict(part.parameters)
    for name, x in tensors.items():
        axis = -2 if _BY_OUTPUTS.fullmatch(name) else -1 if _BY_INPUTS.fullmatch(name) else None
        shape = list(map(int, parameters[name].shape))
        if x.encoding:
            shape[-1] = shape[-1] // x.encoding.elements_per_block * x.encoding.block_size
        if axis is not None:
            x = changed(x, shape, functools.partial(_cut, axis, shape[axis], number))
        yield name, x


def _cut(axis: int, size: int, number: int, whole: np.ndarray) -> np.ndarray:
    """Returns a share along an axis, filled out by zeros. A block of zero bytes is zeros too."""
    share = np.split(whole, [number * size, (number + 1) * size], axis)[1]
    widths = [(0, 0)] * whole.ndim
    widths[axis] = 0, size - share.shape[axis]
    return np.pad(share, widths)


def _watched(x: StoredTensor, bar: "tqdm[object]") -> StoredTensor:
    def noted(values: np.ndarray) -> np.ndarray:
        bar.update(x.nbytes)
        return values

    return changed(x, x.shape, noted)
