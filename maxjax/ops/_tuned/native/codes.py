"""The numbers that Python and cpp/calls.h agree on."""

import enum

from maxjax._types.quantization import QuantizationEncoding

PANEL = 16  # a packed matrix keeps this many outputs side by side

# Narrowest first. Each is a library of its own.
INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx512vnni")

ENCODINGS = [
    QuantizationEncoding[name]
    for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
]


class Action(enum.Enum):
    """What may be done to a product's results before they are stored."""

    ADD, MULTIPLY, RELU, SILU, GELU, GELU_TANH = range(6)
