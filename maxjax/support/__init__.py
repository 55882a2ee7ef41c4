"""The small helpers that programs written for MAX import."""

from maxjax.support import algorithm, math

__all__ = ["algorithm", "math"]
