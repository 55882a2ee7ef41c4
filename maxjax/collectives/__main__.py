"""`python -m maxjax.collectives`: times and checks collectives, in the manner of nccl-tests."""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Sequence

import jax

from maxjax._types.device import accelerator_count
from maxjax.collectives import _options, _report
from maxjax.collectives._launch import Devices
from maxjax.collectives._trials import Row, Trial, from_all_processes, measure
from maxjax.errors import DeviceError, MaxjaxError

__all__: list[str] = []

_DEFAULT_CPUS = 4


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    options = _options.parse(arguments)
    try:
        devices = _start(options)
        with jax.enable_x64(True):
            return _test(options, devices)
    except (MaxjaxError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _start(options: argparse.Namespace) -> Devices:
    """Starts JAX, and returns the devices of every process."""
    if jax.config.values["jax_num_cpu_devices"] < (options.ngpus or 1):
        with contextlib.suppress(RuntimeError):  # JAX is running: make do with what it has
            jax.config.update("jax_num_cpu_devices", options.ngpus or _DEFAULT_CPUS)
    if options.num_processes > 1:
        jax.distributed.initialize(
            options.coordinator,
            options.num_processes,
            options.process_id,
            options.local_device_ids,
            cluster_detection_method="deactivate",
            coordinator_bind_address=options.coordinator,
            initialization_timeout=options.timeout,
            heartbeat_timeout_seconds=options.timeout,
            shutdown_timeout_seconds=options.timeout,
        )
    kind = "gpu" if accelerator_count() else "cpu"
    owned = [jax.local_devices(process, kind) for process in range(jax.process_count())]
    count, fewest = options.ngpus or len(owned[0]), min(map(len, owned))
    if len(set(from_all_processes(count))) > 1:
        raise DeviceError("every process needs the same -g.")
    if count > fewest:
        raise DeviceError(f"-g asks for {count} devices, but JAX sees {fewest} of kind {kind}.")
    return tuple(device for devices in owned for device in devices[:count])


def _say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


def _test(options: argparse.Namespace, devices: Devices) -> int:
    for collective, dtype in itertools.product(options.collectives, options.dtypes):
        largest = Trial(collective, options.via, devices, dtype, options.sizes[-1])
        largest.check_fits()
        if options.check:
            largest.check_is_exact()

    setup = {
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
        _say(f"#   Rank {rank}: process {device.process_index}, {device} ({device.device_kind})")

    results = {name: _sweep(name, options, devices) for name in options.collectives}
    failures = _failures(results, options.min_busbw)
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    if options.json and jax.process_index() == 0:
        _report.write_json(options.json, setup, results, passed=not failures)
    if options.plot and jax.process_index() == 0:
        title = f"{len(devices)} × {devices[0].device_kind}, via {options.via}"
        _report.write_plot(options.plot, title, results)
    return 1 if failures else 0


def _sweep(collective: str, options: argparse.Namespace, devices: Devices) -> list[Row]:
    _say(_report.heading(collective))
    rows = []
    for dtype in options.dtypes:
        for size in options.sizes:
            trial = Trial(collective, options.via, devices, dtype, size)
            rows.append(measure(trial, options.iters, options.warmup_iters, options.check))
            _say(_report.line(rows[-1]))
    _say(_report.footing(rows))
    return rows


def _failures(results: _report.Results, min_busbw: float) -> list[str]:
    failures = []
    for collective, rows in results.items():
        if wrong := _report.total_wrong(rows):
            failures.append(f"{collective} got {wrong} of its elements wrong.")
        if (busbw := _report.average_busbw(rows)) < min_busbw:
            failures.append(
                f"{collective} averaged {busbw:.4g} GB/s of bus bandwidth, under the minimum "
                f"of {min_busbw:g}."
            )
    return failures


if __name__ == "__main__":
    sys.exit(main())
