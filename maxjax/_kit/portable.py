"""Whether the program that is being traced is to be saved, and so must suit every platform."""

from contextvars import ContextVar

exporting: ContextVar[bool] = ContextVar("exporting", default=False)
