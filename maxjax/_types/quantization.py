"""The encodings of quantized weights."""

import enum
from dataclasses import dataclass
from typing import TypeAlias

from maxjax.errors import ArgumentError, MissingWeightError


@dataclass(frozen=True)
class BlockParameters:
    """How many elements share a block, and the bytes that the block takes."""

    elements_per_block: int
    block_size: int


@dataclass(frozen=True)
class QuantizationConfig:
    """The settings of a GPTQ checkpoint. Kept for compatibility: no op computes with GPTQ."""

    quant_method: str
    bits: int
    group_size: int
    desc_act: bool = False
    sym: bool = False


class QuantizationEncoding(enum.Enum):
    """How a row of floats is stored as bytes. All but `GPTQ` are GGML's blocks.

    Wherever one is taken, so is its name in either case.

    Example:
        >>> encoding = QuantizationEncoding("q4_0")
        >>> encoding.elements_per_block, encoding.block_size
        (32, 18)
    """

    Q4_0 = "Q4_0"
    Q4_1 = "Q4_1"
    Q5_0 = "Q5_0"
    Q5_1 = "Q5_1"
    Q8_0 = "Q8_0"
    Q4_K = "Q4_K"
    Q5_K = "Q5_K"
    Q6_K = "Q6_K"
    GPTQ = "GPTQ"

    @classmethod
    def _missing_(cls, value: object) -> "QuantizationEncoding":
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise ArgumentError(f"encoding must be one of {', '.join(cls.__members__)}, got {value!r}.")

    @property
    def name(self) -> str:
        """The name in lower case."""
        return self.value.lower()

    @property
    def is_gguf(self) -> bool:
        """Whether GGUF files use it."""
        return self.value in _BLOCKS

    @property
    def block_parameters(self) -> BlockParameters:
        """The sizes of a block. GPTQ has none, which is a `KeyError`."""
        if not self.is_gguf:
            raise MissingWeightError(f"{self.value} has no blocks.")
        return _BLOCKS[self.value]

    @property
    def elements_per_block(self) -> int:
        """The floats that a block stands for."""
        return self.block_parameters.elements_per_block

    @property
    def block_size(self) -> int:
        """The bytes in a block."""
        return self.block_parameters.block_size


EncodingLike: TypeAlias = QuantizationEncoding | str

_BLOCKS = {
    "Q4_0": BlockParameters(32, 18),
    "Q4_1": BlockParameters(32, 20),
    "Q5_0": BlockParameters(32, 22),
    "Q5_1": BlockParameters(32, 24),
    "Q8_0": BlockParameters(32, 34),
    "Q4_K": BlockParameters(256, 144),
    "Q5_K": BlockParameters(256, 176),
    "Q6_K": BlockParameters(256, 210),
}


def expanded_shape(
    shape: tuple[int, ...], encoding: QuantizationEncoding | None
) -> tuple[int, ...]:
    """Returns the shape of the floats that an array of bytes stands for."""
    if encoding is None:
        return shape
    return *shape[:-1], shape[-1] // encoding.block_size * encoding.elements_per_block
