"""The lines that open the output: the setup, and where each rank runs."""

import argparse
import os

import jax

from maxjax.collectives._command import job, launchers
from maxjax.collectives._command.job import say
from maxjax.collectives._command.variables import Group
from maxjax.collectives._launch import Devices, local_ranks


def introduce(
    options: argparse.Namespace, devices: Devices, groups: tuple[Group, ...]
) -> dict[str, object]:
    """Prints the setup, and returns it."""
    setup: dict[str, object] = {
        "jax": jax.__version__,
        "platform": devices[0].platform,
        "ranks": len(devices),
        "processes": jax.process_count(),
        "via": options.via,
        "iters": options.iters,
        "warmup_iters": options.warmup_iters,
        "check": options.check,
        "agg_iters": options.agg_iters,
        "average": options.average,
    }
    say("# " + ", ".join(f"{name} {value}" for name, value in setup.items()))
    if devices[0].platform == "cpu":
        say(f"# No GPU found: using {len(devices)} CPU devices.")
    if options.split.setting:
        say(f"# {options.split.setting}: groups {len(groups)}, ranks in each {len(groups[0])}")
    say("#\n# Using devices")
    numbers = job.from_all_processes([devices[i].local_hardware_id for i in local_ranks(devices)])
    for rank, (device, number) in enumerate(zip(devices, numbers.ravel(), strict=True)):
        process = job.processes()[device.process_index]
        say(
            f"#  Rank {rank:2} Group {options.split.group_of(rank):2} Pid {process.pid:6} on "
            f"{process.host:>10} device {number:2} [{device}] {device.device_kind}"
        )
    tasks = os.environ.get("SLURM_NTASKS", "1")
    if launchers.is_batch_script() and tasks != "1" and not job.is_job(options):
        say(f"# This is one process. To test Slurm's {tasks} tasks, use srun and --cluster.")
    return setup | {"hosts": [process.host for process in job.processes()], "groups": groups}
