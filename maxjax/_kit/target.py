"""What the compiler needs to know of the machine that a model is for."""

from dataclasses import dataclass

from jax.sharding import Mesh


@dataclass(frozen=True)
class Target:
    """A description of a machine. The devices themselves are named by the program.

    Attributes:
        processes: How many processes the devices belong to.
        mesh: That of the weights, if they are sharded.
    """

    processes: int = 1
    mesh: Mesh | None = None
