"""A placeholder for dividing a batch among replicas of a model."""

from typing import NoReturn

from maxjax.graph.nn._left_out import refuse

__all__ = ["split_batch"]


def split_batch(*args: object, **kwargs: object) -> NoReturn:
    """Left out: it raises when it is called."""
    refuse("split_batch", "Divide the heads among the devices, or load a model on each.")
