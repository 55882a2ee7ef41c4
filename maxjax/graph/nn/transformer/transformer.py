"""The choices of what a transformer returns."""

import enum

__all__ = ["ReturnHiddenStates", "ReturnLogits"]


class ReturnLogits(enum.StrEnum):
    """The tokens whose logits a model returns."""

    LAST_TOKEN = "last_token"
    VARIABLE = "variable"
    ALL = "all"


class ReturnHiddenStates(enum.StrEnum):
    """The hidden states that a model returns."""

    NONE = "none"
    LAST = "last"
    ALL_NORMALIZED = "all_normalized"
