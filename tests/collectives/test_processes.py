import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.bulk

PROGRAMS = "tests.collectives.programs"


def run_together(*commands, **variables):
    """Returns the output of each `python -m` command, all of which must succeed in time."""
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen(
                [sys.executable, "-m", *command.split()],
                cwd=Path(__file__).parents[2],
                env={**os.environ, "JAX_PLATFORMS": "cpu", **variables},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def test_a_thousand_calls_on_eight_devices_finish_also_from_two_threads():
    (output,) = run_together(f"{PROGRAMS} back_to_back", JAX_NUM_CPU_DEVICES="8")
    assert "finished" in output


def test_two_processes_each_pass_their_own_tensors():
    program = f"{PROGRAMS} two_processes {free_address()}"
    outputs = run_together(f"{program} 0", f"{program} 1", JAX_NUM_CPU_DEVICES="3")
    assert all("finished" in output for output in outputs)


def test_the_command_makes_its_devices_and_joins_a_job():
    command = (
        "maxjax.collectives all -b 1K -e 1K -g 2 -n 1 -w 0 --timeout 120 "
        f"--coordinator {free_address()} --num-processes 2 --process-id"
    )
    first, second = run_together(f"{command} 0", f"{command} 1", JAX_NUM_CPU_DEVICES="1")
    assert "ranks 4, processes 2" in first
    assert first.count(": 0 OK") == 4
    assert "busbw" not in second
