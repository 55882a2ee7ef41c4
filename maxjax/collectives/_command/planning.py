"""Turns the flags into trials, and refuses those that cannot run."""

import argparse
import collections
import itertools
import zlib
from collections.abc import Sequence

from maxjax.collectives._command import memory
from maxjax.collectives._command.job import from_all_processes
from maxjax.collectives._command.operations import COLLECTIVES, COPIES
from maxjax.collectives._command.trials import Trial
from maxjax.collectives._command.variables import MIN_BW, Group
from maxjax.collectives._launch import Devices
from maxjax.errors import ArgumentError, DeviceError


def groups_of(options: argparse.Namespace, devices: Devices) -> tuple[Group, ...]:
    """Returns the groups, on which all processes agree."""
    # mpirun passes a variable to other machines only if it is told to.
    numbers: dict[int, int] = {}
    ranks = range(len(devices))
    firsts = from_all_processes([numbers.setdefault(options.split.group_of(r), r) for r in ranks])
    if (firsts != firsts[0]).any():
        raise ArgumentError(
            "every process needs the same NCCL_TESTS_SPLIT and NCCL_TESTS_SPLIT_MASK.\n"
            "Export them to every machine, as with mpirun -x."
        )
    return options.split.groups(len(devices))


def check_agreement(options: argparse.Namespace, trials: Sequence[Trial]) -> None:
    """Processes that disagree would wait for each other, or come to different verdicts."""
    schedule = options.iters, options.agg_iters, options.warmup_iters, options.check
    manner = options.via, options.average, options.duration
    for what, own in {
        f"{MIN_BW}, as with mpirun -x": options.min_bw,
        "--min-busbw": options.min_busbw,
        "--via, -a and --duration": manner,
        "operations, sizes, -n, -m, -w and -c": (schedule, list(map(str, trials))),
    }.items():
        if len(set(from_all_processes(zlib.crc32(repr(own).encode()) // 2))) > 1:
            raise ArgumentError(f"every process needs the same {what}.")


def _trials(
    name: str,
    options: argparse.Namespace,
    devices: Devices,
    groups: tuple[Group, ...],
    sizes: Sequence[int],
) -> list[Trial]:
    via, dtypes, ranks = options.via, list(options.dtypes), tuple(range(len(devices)))
    if name == "pairs":
        links = sorted(link for group in groups for link in itertools.permutations(group, 2))
        return [
            Trial("sendrecv", via, devices, (ranks,), dtypes[0], sizes[-1], link=link)
            for link in links
        ]
    if name == "host":
        ends = itertools.product(ranks, COPIES)
        return [Trial(way, via, devices, ((rank,),), dtypes[0], sizes[-1]) for rank, way in ends]
    operation = COLLECTIVES[name]
    ops = options.ops if operation.reduces else ["sum"]
    roots = range(len(groups[0])) if options.root == "all" else [options.root]
    choices = dtypes, ops, roots if operation.has_root else [0], sizes, (False, True)
    return [
        Trial(name, via, devices, groups, dtype, size, op, root, in_place)
        for dtype, op, root, size, in_place in itertools.product(*choices)
    ]


def _check_ranks(options: argparse.Namespace, groups: tuple[Group, ...]) -> None:
    size, each = len(groups[0]), " of a group" if len(groups) > 1 else ""
    if options.root != "all" and options.root >= size:
        raise ArgumentError(f"-r must be less than the {size} ranks{each}, got {options.root}.")
    if options.collective == "pairs" and size < 2:
        raise DeviceError(f"pairs needs 2 devices or more{' in a group' if each else ''}.")


def _check_route(trial: Trial) -> None:
    """Refuses groups that lie across the processes in a way that only `shard_map` takes."""
    processes = {device.process_index for device in trial.devices}
    for group in trial.groups if trial.has_several_programs else ():
        shares = collections.Counter(trial.devices[rank].process_index for rank in group)
        if trial.via == "list" and set(shares) != processes:
            need = "a rank of each group in every process"
        elif trial.via == "pmap" and len(set(shares.values())) > 1:
            need = "as many ranks of a group in each process that has any"
        else:
            continue
        raise ArgumentError(f"--via {trial.via} needs {need}.\nUse --via shard_map.")


def plan(
    options: argparse.Namespace, devices: Devices, groups: tuple[Group, ...]
) -> list[list[Trial]]:
    """Returns each table's trials, once it is clear that the largest can run."""
    _check_ranks(options, groups)
    for name in options.collectives:
        largest = _trials(name, options, devices, groups, options.sizes[-1:])
        for trial in {(trial.dtype, trial.op): trial for trial in largest}.values():
            _check_route(trial)
            memory.check_fits(trial)
    return [_trials(name, options, devices, groups, options.sizes) for name in options.collectives]
