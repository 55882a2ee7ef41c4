import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.collectives.output import parse

pytestmark = pytest.mark.bulk

PROGRAMS = "tests.collectives.programs"


@contextlib.contextmanager
def started(command, **variables):
    with subprocess.Popen(
        [sys.executable, "-m", *command.split()],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "JAX_PLATFORMS": "cpu", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def ending(process):
    output = process.communicate(timeout=240)[0]
    return process.returncode, output


def run_together(*commands, **variables):
    """Returns the output of each `python -m` command, all of which must succeed in time."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(started(command, **variables)) for command in commands]
        outputs = [ending(process)[1] for process in processes]
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.exhaustive
def test_a_thousand_calls_on_eight_devices_finish_also_from_two_threads():
    (output,) = run_together(f"{PROGRAMS} back_to_back", JAX_NUM_CPU_DEVICES="8")
    assert "finished" in output


def test_two_processes_each_pass_their_own_tensors():
    program = f"{PROGRAMS} two_processes {free_address()}"
    outputs = run_together(f"{program} 0", f"{program} 1", JAX_NUM_CPU_DEVICES="3")
    assert all("finished" in output for output in outputs)


@pytest.mark.exhaustive
def test_the_command_makes_its_devices_and_joins_a_job():
    command = (
        "maxjax.collectives all -b 1K -e 1K -r 3 -g 2 -n 1 -w 0 --timeout 120 "
        f"--coordinator {free_address()} --num-processes 2 --process-id"
    )
    first, second = run_together(f"{command} 0", f"{command} 1", JAX_NUM_CPU_DEVICES="1")
    ranks = parse(first).ranks
    assert [(rank.host, rank.device) for rank in ranks] == [
        (socket.gethostname(), device) for device in (0, 1, 0, 1)
    ]
    assert ranks[0].pid == ranks[1].pid != ranks[2].pid == ranks[3].pid
    assert "ranks 4, processes 2" in first
    assert first.count(": 0 OK") == 9
    assert "busbw" not in second


SMALL = "all_reduce -b 1K -e 1K -g 1 -n 1 -w 0"


def job_of(flags, first="maxjax.collectives", second=None):
    """Returns the command lines of two processes, which by default run the same program."""
    flags += f" --timeout 120 --coordinator {free_address()} --num-processes 2 --process-id"
    return f"{first} {flags} 0", f"{second or first} {flags} 1"


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("split", "via", "groups"),
    [
        ("MOD 3", "shard_map", [0, 1, 2, 0, 1, 2]),
        ("DIV 2", "shard_map", [0, 0, 1, 1, 2, 2]),
        ("AND 0", "pmap", [0] * 6),
        ("AND 0", "list", [0] * 6),
        ("DIV 2", "pmap", [0, 0, 1, 1, 2, 2]),
        ("MOD 2", "list", [0, 1] * 3),
    ],
)
def test_every_operation_across_processes(split, via, groups):
    root = groups.count(0) - 1
    commands = job_of(f"all -b 1K -e 1K -g 3 -n 1 -w 0 -r {root} --via {via}")
    output = parse(run_together(*commands, NCCL_TESTS_SPLIT=split)[0])
    assert [rank.group for rank in output.ranks] == groups
    assert [(row[8], row[12]) for row in output.rows] == [("0", "0")] * 9


@pytest.mark.exhaustive
@pytest.mark.parametrize(("split", "via"), [("MOD 2", "pmap"), ("DIV 3", "list")])
def test_groups_that_only_shard_map_takes_are_refused(split, via):
    own, other = job_of(f"{SMALL} -g 3 --via {via}")
    with (
        started(own, NCCL_TESTS_SPLIT=split) as first,
        started(other, NCCL_TESTS_SPLIT=split) as second,
    ):
        for status, output in (ending(first), ending(second)):
            assert (status, "Use --via shard_map" in output) == (2, True)


@pytest.mark.exhaustive
def test_the_devices_that_xla_flags_asks_for_are_all_tested(monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES", raising=False)
    flags = "--xla_force_host_platform_device_count=5"
    (output,) = run_together("maxjax.collectives all_reduce -e 1K -n 1", XLA_FLAGS=flags)
    assert len(parse(output).ranks) == 5


@pytest.mark.exhaustive
def test_host_copies_in_every_process():
    output, _ = run_together(*job_of("host -e 1K -g 2 -n 1 -w 0"))
    rows = [line.split() for line in output.splitlines() if line[0] != "#"]
    assert [(row[0], row[4], row[7]) for row in rows] == [(rank, "0", "0") for rank in "0123"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "variables", "named"),
    [
        ("", {"NCCL_TESTS_SPLIT": "MOD 2"}, "NCCL_TESTS_SPLIT"),
        ("", {"NCCL_TESTS_MIN_BW": "1000"}, "NCCL_TESTS_MIN_BW"),
        ("-e 2K -f 2", {}, "operations, sizes"),
        ("--duration 5", {}, "--via, -a and --duration"),
    ],
)
def test_processes_must_agree(flags, variables, named):
    own, other = job_of(SMALL)
    with started(f"{own} {flags}", **variables) as first, started(other) as second:
        for status, output in (ending(first), ending(second)):
            assert (status, f"needs the same {named}" in output) == (2, True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "programs",
    [("maxjax.collectives", f"{PROGRAMS} late_command"), (f"{PROGRAMS} clocked_command",)],
    ids=["also alone", "only among others"],
)
def test_a_slow_process_is_named(programs, tmp_path):
    path = tmp_path / "results.json"
    flags = f"{SMALL} -n 3 -c 0 -a 3 --json {path}"
    output, _ = run_together(*job_of(flags, *programs))
    named = re.findall(r"SLOW RANK: rank (\d) \(process (\d), \S+ on (\S+)\)", output)
    assert named == [("1", "1", socket.gethostname())]
    (table,) = json.loads(path.read_text())["results"]
    (row,) = table["rows"]
    assert table["slow_ranks"] == [1]
    assert [process["process"] for process in row["processes"]] == [0, 1]
    assert row["time_us"] == max(process["time_us"] for process in row["processes"])
    assert row["processes"][1]["p50"] > 0.299e6


@pytest.mark.exhaustive
def test_the_group_of_a_slow_process_is_named():
    commands = job_of(f"{SMALL} -g 2 -n 3 -c 0", f"{PROGRAMS} clocked_command")
    output, _ = run_together(*commands, NCCL_TESTS_SPLIT="DIV 2")
    named = re.findall(r"SLOW GROUP: (.*) takes", output)
    assert named == [f"group 1 (ranks 2, 3 on {socket.gethostname()})"]


@pytest.mark.exhaustive
def test_a_slurm_job_names_a_wrong_element_in_another_process():
    address = free_address()
    job = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "2",
        "SLURM_LOCALID": "0",
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
    }
    command = f"{PROGRAMS} faulty_command {SMALL} --timeout 120 --cluster slurm"
    with (
        started(command, **job, SLURM_PROCID="0") as first,
        started(command, **job, SLURM_PROCID="1") as second,
    ):
        (status, output), (other_status, _) = ending(first), ending(second)
    assert (status, other_status) == (1, 1), output
    assert re.search(r"rank 1 \(process 1, .* 1 wrong, the first at index 5: got -1.0", output)


@pytest.mark.exhaustive
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_process_is_named(victim):
    command = (
        f"maxjax.collectives {SMALL} --duration 600 --timeout 16 "
        f"--coordinator {free_address()} --num-processes 2 --process-id"
    )
    with started(f"{command} 0") as first, started(f"{command} 1") as second:
        assert any("Avg bus bandwidth" in line for line in first.stdout)
        (first, second)[victim].kill()
        status, output = ending((second, first)[victim])
    assert status == 2
    assert f"error: process {victim} died" in output


@pytest.mark.exhaustive
def test_a_stuck_process_ends_an_open_mpi_5_job():
    flags = f"{SMALL} --timeout 120 --cluster --coordinator {free_address()}"
    job = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
    with (
        started(f"{PROGRAMS} stuck_command {flags}", **job, OMPI_COMM_WORLD_RANK="0") as first,
        started(f"{PROGRAMS} stuck_command {flags}", **job, OMPI_COMM_WORLD_RANK="1") as stuck,
    ):
        (status, _), (other_status, output) = ending(first), ending(stuck)
    assert (status, other_status) == (2, 2)
    assert f"process 1 on {socket.gethostname()} is still measuring all_reduce" in output


@pytest.mark.exhaustive
def test_a_worker_that_cannot_even_time_out_is_killed():
    job = {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    flags = f"{SMALL} --timeout 1 --cluster --coordinator {free_address()}"
    with started(f"{PROGRAMS} frozen_command {flags}", **job) as frozen:
        status, output = ending(frozen)
    assert (status, "is frozen" in output) == (2, True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("process", [0, 1])
def test_a_join_that_times_out(process):
    flags = f"--timeout 1 --coordinator {free_address()} --num-processes 2 --process-id {process}"
    with started(f"maxjax.collectives {SMALL} {flags}") as alone:
        status, output = ending(alone)
    assert (status, "error: timed out after 1 s" in output) == (2, True)


@pytest.mark.exhaustive
def test_a_taken_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        flags = f"--coordinator {address} --num-processes 2 --process-id 0"
        with started(f"maxjax.collectives {SMALL} {flags}") as first:
            status, output = ending(first)
    assert (status, f"cannot listen on {address}" in output) == (2, True)
