"""Notes which encoding a tensor's bytes are in, so that a state can be checked when it is loaded.

The bytes cannot tell: a row of Q4_K is as long as one of Q4_0. What is computed from a tensor has
no note, and counts as bare bytes.
"""

import weakref
from typing import TypeVar

from maxjax._dispatch.handles import Handle, storage_of
from maxjax._dispatch.storage import Storage
from maxjax._types.quantization import QuantizationEncoding

_H = TypeVar("_H", bound=Handle)
_notes: weakref.WeakKeyDictionary[Storage, QuantizationEncoding] = weakref.WeakKeyDictionary()


def with_encoding(tensor: _H, encoding: QuantizationEncoding | None) -> _H:
    """Notes the encoding, if there is one, and returns the tensor. Pickles name this function."""
    if encoding is not None:
        _notes[storage_of(tensor)] = encoding
    return tensor


def noted_encoding(value: object) -> QuantizationEncoding | None:
    return _notes.get(storage_of(value)) if isinstance(value, Handle) else None
