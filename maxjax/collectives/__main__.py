"""`python -m maxjax.collectives`: times and checks collectives, in the manner of nccl-tests."""

import argparse
import contextlib
import functools
import itertools
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence

import jax

from maxjax._types.device import _local_devices, accelerator_count
from maxjax.collectives._command import job, launchers, progress, report, verdict
from maxjax.collectives._command.job import from_all_processes
from maxjax.collectives._command.measuring import Route, Row, measure, route
from maxjax.collectives._command.options import parse
from maxjax.collectives._command.trials import Trial, place_of
from maxjax.collectives._launch import Devices
from maxjax.errors import ArgumentError, DeviceError, MaxjaxError

__all__: list[str] = []

_DEFAULT_CPUS = 4
_RETIMINGS = 2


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


def _start(options: argparse.Namespace) -> Devices:
    """Starts JAX, and returns the devices of every process."""
    if jax.config.values["jax_num_cpu_devices"] < (options.ngpus or 1):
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
    job.hosts()  # while all processes are in step
    return tuple(device for devices in owned for device in devices[:count])


def _say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


def _trials(
    name: str, options: argparse.Namespace, devices: Devices, sizes: Sequence[int]
) -> list[Trial]:
    if name == "pairs":
        (dtype,), links = options.dtypes, itertools.permutations(range(len(devices)), 2)
        return [Trial("sendrecv", options.via, devices, dtype, sizes[-1], link=x) for x in links]
    ops = options.ops if name == "all_reduce" else ["sum"]
    return [
        Trial(name, options.via, devices, dtype, size, op, options.root)
        for dtype, op, size in itertools.product(options.dtypes, ops, sizes)
    ]


def _plan(options: argparse.Namespace, devices: Devices) -> dict[str, list[Trial]]:
    """Returns each collective's trials, once it is clear that the largest can run."""
    if options.root >= len(devices):
        raise ArgumentError(f"-r must be less than the {len(devices)} ranks, got {options.root}.")
    if options.collective == "pairs" and len(devices) < 2:
        raise DeviceError("pairs needs 2 devices or more.")
    for name in options.collectives:
        for largest in _trials(name, options, devices, options.sizes[-1:]):
            largest.check_fits()
            if options.check:
                largest.check_is_exact()
    return {name: _trials(name, options, devices, options.sizes) for name in options.collectives}


def _test(options: argparse.Namespace, devices: Devices) -> int:
    plan = _plan(options, devices)
    baseline: dict[Trial, float] = {}

    @progress.doing("opening its files")
    def open_files() -> None:
        for flag, path in (("--json", options.json), ("--plot", options.plot)):
            if path:
                report.check_writable(flag, path)
        if options.baseline:
            trials = itertools.chain(*plan.values())
            baseline.update(verdict.read_baseline(options.baseline, trials))

    @progress.doing("writing its files")
    def write_files() -> None:
        if options.json:
            report.write_json(options.json, setup, results, failures)
        if options.plot:
            title = f"{len(devices)} × {devices[0].device_kind}, via {options.via}"
            report.write_plot(options.plot, title, results)

    job.in_first_process(open_files)
    setup = _introduce(options, devices)
    results = _passes(plan, options)
    if options.baseline:
        rows = [row for table in results.values() for row in table]
        _say(
            f"# The baseline has {sum(row.trial in baseline for row in rows)} of {len(rows)} rows."
        )
    failures = verdict.failures(results, options.min_busbw, baseline, options.tolerance)
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    job.in_first_process(write_files)
    return int(from_all_processes(len(failures)).any())  # only process 0 has the baseline


def _introduce(options: argparse.Namespace, devices: Devices) -> dict[str, object]:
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
    }
    _say("# " + ", ".join(f"{name} {value}" for name, value in setup.items()))
    if devices[0].platform == "cpu":
        _say(f"# No GPU found: using {len(devices)} CPU devices.")
    for rank, device in enumerate(devices):
        _say(f"#   Rank {rank}: {place_of(device)} ({device.device_kind})")
    tasks = os.environ.get("SLURM_NTASKS", "1")
    if launchers.is_batch_script() and tasks != "1" and not job.is_job(options):
        _say(f"# This is one process. To test Slurm's {tasks} tasks, use srun and --cluster.")
    return setup | {"hosts": job.hosts()}


def _passes(plan: dict[str, list[Trial]], options: argparse.Namespace) -> verdict.Results:
    """Sweeps once, and again until `--duration` is over."""
    start, routes = time.monotonic(), functools.cache(route) if options.duration else route
    results = {}
    for name, trials in plan.items():
        _say(report.heading(trials))
        results[name] = _sweep(trials, options, routes, 0)
        _say(report.footing(results[name]))
    if options.duration is None:
        return results
    for number in itertools.count(1):
        if from_all_processes(time.monotonic() - start).max() >= options.duration:
            break
        for name, trials in plan.items():
            later = _sweep(trials, options, routes, number)
            results[name] = list(map(Row.followed_by, results[name], later))
    _say(report.spreads(results))
    for name, rows in results.items():
        _say(f"#\n# {name}, over all passes\n{report.footing(rows)}")
    return results


def _sweep(
    trials: list[Trial], options: argparse.Namespace, routes: Callable[[Trial], Route], number: int
) -> list[Row]:
    def measured(trial: Trial, checks: int) -> Row:
        seeds = range(1 + number * checks, 1 + (number + 1) * checks)
        with progress.doing(f"measuring {trial}"):
            return measure(trial, routes(trial), options.iters, options.warmup_iters, seeds)

    rows = []
    for trial in trials:
        rows.append(measured(trial, options.check))
        if not (number or trial.link):
            _say(report.line(rows[-1]))
        for fault in report.faults(rows[-1]):
            _say(fault)
    # A busy host slows any link once. A bad link is slow every time.
    for _ in range(_RETIMINGS):
        for row in verdict.slow_links(rows):
            best = min(row.times_us, measured(row.trial, 0).times_us)
            rows[rows.index(row)] = row._replace(times_us=best)
    return rows


if __name__ == "__main__":
    _flags = parse(None)
    sys.exit(job.supervised(lambda: _run(_flags), _flags) if job.is_job(_flags) else _run(_flags))
