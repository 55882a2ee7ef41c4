"""Refuses a trial that would run out of memory, before anything is allocated."""

import os
from pathlib import Path

from maxjax.collectives._launch import local_ranks
from maxjax.collectives._trials import Trial, from_all_processes
from maxjax.errors import ArgumentError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _host_memory() -> int:
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def check_fits(trial: Trial) -> None:
    """Raises in every process if any lacks the memory."""
    local = [trial.devices[rank] for rank in local_ranks(trial.devices)]
    # A rank holds its input, this result and the last, and XLA's 32-bit copies in and out.
    per_rank = 3 * trial.size + 2 * trial.size * max(4 // trial.dtype.itemsize, 1)
    on_host = (len(local) + 3) * trial.size  # the inputs as they are made, and the right answer
    if local[0].platform == "cpu":  # other processes may well be on this machine too
        needs = [("the host", on_host + per_rank * len(trial.devices), _host_memory())]
    else:
        needs = [("the host", on_host, _host_memory())]
        stats = [(device, device.memory_stats() or {}) for device in local]
        needs += [(str(d), per_rank, s["bytes_limit"]) for d, s in stats if "bytes_limit" in s]
    short = [
        f"it needs about {needed / 2**30:.1f} GiB on {place}, which has {present / 2**30:.1f} GiB"
        for place, needed, present in needs
        if needed > present
    ]
    if from_all_processes(len(short)).any():
        reason = short[0] if short else "another process has too little"
        raise ArgumentError(
            f"{trial.collective} of {trial.size} bytes does not fit in memory: {reason}.\n"
            "Lower -e, or use fewer devices."
        )
