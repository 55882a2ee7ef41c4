"""The command as one of several processes: joining, agreeing, and ending when another fails."""

import argparse
import functools
import os
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn

import jax
import numpy as np
from numpy.typing import ArrayLike

from maxjax.collectives._command import progress
from maxjax.collectives._launch import AXIS, Devices, joined, mapped
from maxjax.collectives._ranks import from_every_process
from maxjax.errors import ArgumentError, MaxjaxError

# Added to a worker's exit status, to tell it from XLA's own 1.
_DELIBERATE = 100
_offset = 0
_JOINING = "waiting for all processes to join"
_LINGER = 1  # seconds for every process to say where it is stuck, before one's exit aborts all
_GRACE = 5  # seconds past --timeout, so that the worker's own message comes first


class Process(NamedTuple):
    host: str
    pid: int


def is_job(options: argparse.Namespace) -> bool:
    return bool(options.cluster) or options.num_processes > 1


def say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


@functools.cache
def _all_gather(devices: Devices) -> Callable[[jax.Array], jax.Array]:
    return mapped(lambda x: jax.lax.all_gather(x, AXIS, tiled=True), devices)


def from_all_processes(value: ArrayLike) -> np.ndarray:
    """Returns each process's numbers, along a new first axis. It is also a barrier.

    JAX's `process_allgather` waits for one device, and the others would run on into a timing.
    """
    own = np.asarray(value)[None]
    if jax.process_count() == 1:
        return own
    devices = tuple(jax.devices())
    with progress.doing("waiting for the other processes"):
        parts = [jax.device_put(own, device) for device in jax.local_devices()]
        gathered = _all_gather(devices)(joined(parts, devices)).block_until_ready()
    _, firsts = np.unique([device.process_index for device in devices], return_index=True)
    return np.asarray(gathered.addressable_data(0))[firsts]


@functools.cache
def processes() -> list[Process]:
    """All processes must make their first call together."""
    own = Process(socket.gethostname(), os.getpid())
    return [Process(*x) for x in from_every_process(own)] if jax.process_count() > 1 else [own]


def this_process(options: argparse.Namespace) -> str:
    return f"process {options.process_id or 0} on {socket.gethostname()}"


def in_first_process(action: Callable[[], object]) -> None:
    """Runs something that needs process 0's files. If it is refused, every process raises."""
    refusal: Exception | None = None
    try:
        if jax.process_index() == 0:
            action()
    except (MaxjaxError, OSError) as error:
        refusal = error
    if from_all_processes(refusal is not None).any():
        raise refusal or ArgumentError("process 0 cannot use its files: see its message.")


def _give_up(message: str) -> NoReturn:
    """Exits without JAX's shutdown, which would wait for the other processes."""
    print(f"error: {message}", file=sys.stderr, flush=True)
    time.sleep(_LINGER)
    os._exit(_offset + 2)


def time_out(options: argparse.Namespace) -> NoReturn:
    """Ends a process that has made no progress.

    Every process says what it is doing, so a stuck one stands out from those that wait.
    """
    advice = "If it is only slow, raise --timeout."
    if progress.activity() == _JOINING:
        advice = "Check that each has started, with the same coordinator and an id of its own."
    _give_up(
        f"timed out after {options.timeout} s: {this_process(options)} is still "
        f"{progress.activity()}.\n{advice}"
    )


def _check_port(address: str) -> None:
    """Raises if the coordinator's port is taken.

    XLA crashes on a taken port, or shares it with the job that has it.
    """
    host, port = address.rsplit(":", 1)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        raise ArgumentError(
            f"process 0 cannot listen on {address}: {error.strerror}.\n"
            "Give --coordinator an address of this machine, and a port that is not taken."
        ) from None


@progress.doing(_JOINING)
def join(options: argparse.Namespace) -> None:
    if options.process_id == 0 and options.coordinator:
        _check_port(options.coordinator)
    try:
        jax.distributed.initialize(
            options.coordinator,
            options.num_processes,
            options.process_id,
            options.local_device_ids,
            # Left to choose, JAX would also ask the metadata servers of clouds.
            cluster_detection_method=options.detection or "deactivate",
            coordinator_bind_address=options.coordinator,
            initialization_timeout=options.timeout + _GRACE,  # XLA aborts when it is over
            heartbeat_timeout_seconds=max(options.timeout // 2, 1),
            shutdown_timeout_seconds=options.timeout,
        )
    except (ValueError, RuntimeError) as error:
        under = f" under {options.cluster}" if options.cluster else ""
        raise ArgumentError(f"JAX cannot join a job{under}: {error}") from None


def wait_for_blame(options: argparse.Namespace) -> NoReturn:
    """Waits after a failed exchange, so that XLA can name a dead process and end this one."""
    progress.step()
    time.sleep(max(0.9 * options.timeout - _LINGER, 0))
    _give_up(f"{this_process(options)} cannot go on with the others.")


def supervised(run: Callable[[], int], options: argparse.Namespace) -> int:
    """Calls `run` in a child, since XLA aborts a process whose job has failed.

    It returns in both processes, with the status to exit with. JAX must not have started.
    """
    global _offset
    (log, log_end), (lifeline, lifeline_end) = os.pipe(), os.pipe()
    chatter, chatter_end = os.pipe()
    if not (worker := os.fork()):
        os.dup2(log_end, sys.stderr.fileno())
        # gloo and NCCL print to the standard output, where parsers would take that for rows.
        standard_output = sys.stdout.fileno()
        sys.stdout = os.fdopen(os.dup(standard_output), "w")
        os.dup2(chatter_end, standard_output)
        for descriptor in (log, log_end, chatter, chatter_end, lifeline_end):
            os.close(descriptor)
        threading.Thread(target=_exit_with_parent, args=[lifeline], daemon=True).start()
        _offset = _DELIBERATE
        return _DELIBERATE + run()
    os.close(log_end)
    os.close(chatter_end)
    commenter = threading.Thread(target=_pass_on_as_comments, args=[chatter], daemon=True)
    commenter.start()

    def end_frozen_worker() -> None:
        print(f"error: {this_process(options)} is frozen, so it is killed.", file=sys.stderr)
        os.kill(worker, signal.SIGKILL)

    with (
        progress.watched(options.timeout + _GRACE, end_frozen_worker),
        open(log, errors="replace") as lines,
    ):
        text = _passed_on(lines)
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    commenter.join(_LINGER)
    if status - _DELIBERATE in (0, 1, 2):
        return status - _DELIBERATE
    print(f"error: {_cause(text, status, this_process(options))}", file=sys.stderr)
    return 2


def _exit_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # nothing is written: it returns when the parent's end closes
    os._exit(2)


def _pass_on_as_comments(descriptor: int) -> None:
    with open(descriptor, errors="replace") as lines:
        for line in lines:
            print(f"# {line.rstrip()}\n", end="", file=sys.stderr, flush=True)


def _passed_on(lines: Iterable[str]) -> str:
    """Copies the worker's messages to stderr, and returns the last of them."""
    text = ""
    for line in lines:
        print(line, end="", file=sys.stderr, flush=True)
        text = (text + line)[-(2**16) :]
    return text


def _cause(log: str, status: int, worker: str) -> str:
    """Works out from XLA's last words why it ended the worker."""
    if silent := re.search(r"stopped sending heartbeats\):((?:[\s,]*(?:/job:\S+:)?\d+)+)", log):
        names = ", ".join(re.findall(r"(\d+)(?![\d/])", silent[1]))
        return f"process {names} died, or stopped answering."
    if re.search("Failed to add port|Address already in use", log):
        return "process 0 cannot listen on the coordinator's port, which is taken."
    if "UNAVAILABLE" in log:
        return "process 0 died, or left because another did. It coordinates the job."
    if "distributed service" in log:
        return "another process died or left the job: see XLA's message above."
    ending = signal.Signals(-status).name if status < 0 else f"status {status}"
    return f"{worker} died, with {ending}."
