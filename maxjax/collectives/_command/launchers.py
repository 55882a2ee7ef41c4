"""What `mpirun`, `srun` and their like say about a job, in the variables that they set."""

import importlib.util
import os
from typing import NamedTuple

from maxjax.errors import ArgumentError


class Launcher(NamedTuple):
    """The variables that hold the job's size, and a process's place in it and on its machine."""

    size: str
    rank: str
    local_rank: str


# mpirun comes first, since it may run inside Slurm.
CLUSTERS = {
    "ompi": Launcher("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "slurm": Launcher("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"),
}
# The size and rank of MPICH and Intel MPI, of MVAPICH, and of torchrun.
_OTHERS = {
    "PMI_SIZE": "PMI_RANK",
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_RANK",
    "WORLD_SIZE": "RANK",
}


def number(variable: str) -> int:
    if not (text := os.environ.get(variable, "")).isdecimal():
        raise ArgumentError(
            f"{variable} must be a number, got {text or 'nothing'}: srun or mpirun sets it."
        )
    return int(text)


def find(cluster: str) -> str:
    """Returns the launcher that started this process, of those that `--cluster` allows."""
    asked = {name: x for name, x in CLUSTERS.items() if cluster in (name, "auto")}
    for name, launcher in asked.items():
        if launcher.rank in os.environ:
            return name
    unset = " or ".join(launcher.rank for launcher in asked.values())
    raise ArgumentError(f"--cluster finds no {unset}: start it with srun or mpirun")


def job_size(cluster: str) -> int:
    if cluster == "slurm" and "SLURM_STEP_NUM_TASKS" in os.environ:
        return number("SLURM_STEP_NUM_TASKS")  # a step may have fewer tasks than its allocation
    return number(CLUSTERS[cluster].size)


def is_batch_script() -> bool:
    """Whether this process is the script of a Slurm job.

    Slurm runs a script once, but gives it the variables of the allocation's first task.
    """
    is_step = any(name.startswith("SLURM_STEP") for name in os.environ)
    return os.environ.get("SLURM_PROCID") == "0" and not is_step


def is_on_one_machine(cluster: str) -> bool:
    size = job_size(cluster)
    return size == 1 or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size)


def detection(cluster: str) -> str | None:
    """Returns the name of JAX's way to find process 0 under a launcher, if it has one."""
    if cluster == "slurm":
        return "slurm" if {"SLURM_JOB_ID", "SLURM_STEP_NODELIST"} <= set(os.environ) else None
    if "OMPI_MCA_orte_hnp_uri" in os.environ:  # Open MPI 5 no longer sets it
        return "ompi"
    return "mpi4py" if importlib.util.find_spec("mpi4py") else None


def check_is_alone() -> None:
    """Refuses to be one rank of a job that it has not joined: no link between ranks is tested."""
    jobs = [
        (job_size(name), "--cluster")
        for name, launcher in CLUSTERS.items()
        if launcher.rank in os.environ and not (name == "slurm" and is_batch_script())
    ]
    jobs += [
        (number(size), f"--num-processes ${size} --process-id ${rank}")
        for size, rank in _OTHERS.items()
        if size in os.environ and rank in os.environ
    ]
    for count, flags in jobs:
        if count > 1:
            raise ArgumentError(
                f"this is one of {count} processes that a launcher started.\n"
                f"Give {flags} to test them together, or --num-processes 1 to test each alone."
            )
