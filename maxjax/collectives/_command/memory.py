"""Refuses a trial that would not fit in memory, before the system kills it."""

import math
import os
from pathlib import Path

from maxjax.collectives._command.job import from_all_processes
from maxjax.collectives._command.trials import Trial
from maxjax.errors import ArgumentError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _host_memory() -> int:
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def check_fits(trial: Trial) -> None:
    """Raises in every process if any lacks the memory."""
    local = [trial.devices[rank] for rank in trial.local_ranks]
    # A rank holds its input, this result and the last, and XLA's 32-bit copies in and out.
    per_rank = 3 * trial.size + 2 * trial.size * max(4 // trial.dtype.itemsize, 1)
    per_rank += trial.size * trial.group_size * trial.gathers_factors
    on_host = (2 * len(local) + 3) * trial.size  # the inputs, and the right answers
    if trial.devices[0].platform == "cpu":  # other processes may well be on this machine too
        needs = [("the host", on_host + per_rank * len(trial.ranks), _host_memory())]
    else:
        needs = [("the host", on_host, _host_memory())]
        limits = {str(d): (d.memory_stats() or {}).get("bytes_limit", math.inf) for d in local}
        needs += [(device, per_rank, limit) for device, limit in limits.items()]
    short = [
        f"it needs about {need / 2**30:.1f} GiB on {place}, which has {limit / 2**30:.1f} GiB"
        for place, need, limit in needs
        if need > limit
    ]
    if from_all_processes(len(short)).any():
        reason = short[0] if short else "another process has too little"
        raise ArgumentError(
            f"{trial.name} of {trial.size} bytes does not fit in memory: {reason}.\n"
            "Lower -e, or use fewer devices."
        )
