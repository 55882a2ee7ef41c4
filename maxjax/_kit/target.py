"""What the compiler needs to know of the machine that a model is for."""

from dataclasses import dataclass

from jax.sharding import Mesh


@dataclass(frozen=True)
class Target:
    """A description of a machine. The devices themselves are named by the program.

    Attributes:
        processes: How many processes the devices belong to.
        mesh: That of the weights, if they are sharded.
        kernels: The instruction set of the CPU kernels, if they are to be used.
        why_no_kernels: Says why they are not, for `explain`.
    """

    processes: int = 1
    mesh: Mesh | None = None
    kernels: str | None = None
    why_no_kernels: str = ""
