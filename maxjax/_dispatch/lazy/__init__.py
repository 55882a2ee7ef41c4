"""`F.lazy()`: calls that are recorded at once, and run when a value is needed."""

from maxjax._dispatch.lazy.realizing import defer, realize
from maxjax._dispatch.lazy.recording import LazyRecorder
from maxjax._dispatch.lazy.symbols import LazySymbol

__all__ = ["LazyRecorder", "LazySymbol", "defer", "realize"]
