"""`python -m maxjax.collectives`: times and checks collectives, in the manner of nccl-tests."""

import argparse
import contextlib
import itertools
import os
import re
import sys
import traceback
from collections.abc import Sequence

import jax

from maxjax._types.device import _local_devices, accelerator_count
from maxjax.collectives._command import baseline, job, planning, plots, progress, saving
from maxjax.collectives._command.introduction import introduce
from maxjax.collectives._command.job import from_all_processes
from maxjax.collectives._command.options import parse
from maxjax.collectives._command.sweeping import Sweeper
from maxjax.collectives._command.trials import Trial
from maxjax.collectives._command.verdict import Limits
from maxjax.collectives._launch import Devices
from maxjax.errors import DeviceError, MaxjaxError

__all__: list[str] = []

_DEFAULT_CPUS = 4


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    return _run(parse(arguments))


def _run(options: argparse.Namespace) -> int:
    with progress.watched(options.timeout, lambda: job.time_out(options)):
        return _status(options)


def _status(options: argparse.Namespace) -> int:
    where = f"\nThis is {job.this_process(options)}." if job.is_job(options) else ""
    try:
        devices = _start(options)
        with jax.enable_x64(True):
            return _test(options, devices)
    except (MaxjaxError, OSError) as error:
        print(f"error: {error}{where}", file=sys.stderr)
        return 2
    except Exception:  # Python's own status would be 1, which means a wrong element
        traceback.print_exc()
        if job.is_job(options) and jax.distributed.is_initialized():
            job.wait_for_blame(options)
        return 2


def _cpus_asked_for() -> int:
    flag = re.search(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    setting = jax.config.values["jax_num_cpu_devices"]
    return int(flag[1]) if flag and setting < 0 else setting


def _start(options: argparse.Namespace) -> Devices:
    """Starts JAX, and returns the devices of every process."""
    if _cpus_asked_for() < (options.ngpus or 1):
        with contextlib.suppress(RuntimeError):  # JAX is running: make do with what it has
            jax.config.update("jax_num_cpu_devices", options.ngpus or _DEFAULT_CPUS)
    if job.is_job(options):
        job.join(options)
    elif options.local_device_ids:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, options.local_device_ids)))
    kind = "gpu" if accelerator_count() else "cpu" if _local_devices("cpu") else None
    owned = [jax.local_devices(process, kind) for process in range(jax.process_count())]
    count, fewest = options.ngpus or len(owned[0]), min(map(len, owned))
    if len(set(from_all_processes(count))) > 1:
        raise DeviceError("every process needs the same -g.")
    if count > fewest:
        raise DeviceError(f"-g asks for {count} devices, but JAX sees {fewest} of kind {kind}.")
    job.processes()  # while all processes are in step
    return tuple(device for devices in owned for device in devices[:count])


def _test(options: argparse.Namespace, devices: Devices) -> int:
    groups = planning.groups_of(options, devices)
    plan = planning.plan(options, devices, groups)
    trials = list(itertools.chain(*plan))
    planning.check_agreement(options, trials)
    earlier: dict[Trial, float] = {}

    @progress.doing("opening its files")
    def open_files() -> None:
        for flag, path in (("--json", options.json), ("--plot", options.plot)):
            if path:
                saving.check_writable(flag, path)
        if options.baseline:
            earlier.update(baseline.read(options.baseline, trials, groups))

    @progress.doing("writing its files")
    def write_files() -> None:
        if options.json:
            saving.write_json(options.json, setup, tables, options.split)
        if options.plot:
            plots.write_plot(options.plot, [row for table in tables for row in table.rows])

    job.in_first_process(open_files)
    setup = introduce(options, devices, groups)
    if options.baseline:
        rows = [trial in earlier for trial in trials if not trial.in_place]
        job.say(f"# The baseline has {sum(rows)} of {len(rows)} rows.")
    limits = Limits(options.min_busbw, options.min_bw, earlier, options.tolerance)
    tables = Sweeper(options, limits).run(plan)
    job.in_first_process(write_files)
    has_failed = any(table.failures for table in tables)
    return int(from_all_processes(has_failed).any())  # only process 0 has the baseline


if __name__ == "__main__":
    _flags = parse(None)
    sys.exit(job.supervised(lambda: _run(_flags), _flags) if job.is_job(_flags) else _run(_flags))
