"""What an op does to the axes of its operands, which is all that a pass may know about it."""


class Trait:
    """The default, of an op about which nothing is known."""

    is_view = False  # XLA reads through it, so keeping its result would only take memory


class View(Trait):
    """Reorders axes, or adds or drops those of size 1."""

    is_view = True


class Reshapes(Trait):
    """Gives the same elements, in the same order, another shape."""

    is_view = True


EXACT, VIEW, RESHAPES = Trait(), View(), Reshapes()
