"""The masks of attention."""

import enum

__all__ = ["MHAMaskVariant"]


class MHAMaskVariant(enum.StrEnum):
    """Which positions `j` of its own sequence the position `p` sees, with a window of `w`.

    Attributes:
        CAUSAL_MASK: `j <= p`. It ignores `w`.
        NULL_MASK: All that are stored, the new ones included. It ignores `w`.
        CHUNKED_CAUSAL_MASK: `j <= p` and `j // w == p // w`.
        SLIDING_WINDOW_CAUSAL_MASK: `p - w < j <= p`.
    """

    CAUSAL_MASK = "0"
    NULL_MASK = "2"
    CHUNKED_CAUSAL_MASK = "3"
    SLIDING_WINDOW_CAUSAL_MASK = "4"
