"""The enums and plain classes that a saved model may hold among an op's arguments.

Their names, and those of their fields and members, are part of the file format.
"""

from typing import TypeVar

from maxjax._types.layouts import ConvInputLayout, FilterLayout
from maxjax._types.quantization import QuantizationEncoding

_Class = TypeVar("_Class", bound=type)

records: dict[str, type] = {
    cls.__name__: cls for cls in (ConvInputLayout, FilterLayout, QuantizationEncoding)
}


def record(cls: _Class) -> _Class:
    """Marks an enum, a dataclass or a named tuple as one that saved models may hold.

    If a class has the property `is_well_formed`, a file is refused where that is false.
    """
    records[cls.__name__] = cls
    return cls
