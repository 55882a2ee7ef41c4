"""Runs the tests and benchmarks that most need a GPU, in under 10 minutes, and writes a report."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
SECONDS = 540  # for all steps together
_LEFT_FOR_EACH = 30  # seconds that no step may take from each later one

_PYTEST = ["-m", "pytest", "-v", "--tb=short", "--no-header", "-p", "no:cacheprovider"]
# Each has a process of its own, so that a crash or a hang loses no other.
STEPS = {
    "Products and attention": [
        *_PYTEST,
        "tests/gpu/test_products.py",
        "tests/gpu/test_attention.py",
    ],
    "Every op": [*_PYTEST, "tests/gpu/test_every_op.py"],
    "Benchmarks": ["-m", "benchmarks.gpu"],
    "Kernels": [*_PYTEST, "tests/custom/test_kernels.py", "tests/custom/test_triton.py"],
    "Collectives": [*_PYTEST, "tests/gpu/test_collectives.py"],
    "cuDNN": [*_PYTEST, "tests/ops/test_cudnn.py"],
    "Generation": [*_PYTEST, "tests/nn/test_generation.py"],
}
_DESCRIBE = """
import jax, maxjax, pytest
from benchmarks.report import machine
print(maxjax.driver.accelerator_count(), {**machine(), "devices": jax.local_device_count()})
"""


class Outcome(NamedTuple):
    verdict: str
    seconds: float
    output: str


def run(arguments: list[str], environment: dict[str, str], seconds: float) -> Outcome:
    start = time.monotonic()
    try:
        done = subprocess.run(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
        )
        verdict, output = "failed" if done.returncode else "passed", done.stdout
    except subprocess.TimeoutExpired as error:
        verdict, output = "ran out of time", error.output or b""
    return Outcome(verdict, time.monotonic() - start, output.decode(errors="replace").strip())


def as_markdown(machine: str, outcomes: dict[str, Outcome]) -> str:
    rows = [f"| {name} | {each.verdict} | {each.seconds:.0f} |" for name, each in outcomes.items()]
    table = "\n".join(["| Step | Result | Seconds |", "| --- | --- | --- |", *rows])
    details = [f"## {name}\n\n```text\n{each.output}\n```" for name, each in outcomes.items()]
    return "\n\n".join([machine, table, *details]) + "\n"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-report.md")
    parser.add_argument("--rehearse", action="store_true", help="run on 8 CPU devices instead")
    options = parser.parse_args(arguments)
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"} if options.rehearse else {}
    end = time.monotonic() + SECONDS

    found = run(["-c", _DESCRIBE], environment, SECONDS)
    if found.verdict != "passed":
        sys.exit(f"{found.output}\n\n{sys.executable} cannot start JAX, maxjax and pytest.")
    cards, _, machine = found.output.splitlines()[-1].partition(" ")
    if cards == "0" and not options.rehearse:
        sys.exit(
            f"JAX finds no GPU in {sys.executable}, so nothing was run.\n"
            'Set PYTHON to one that has "maxjax[cuda12]" or "maxjax[cuda13]", and unset '
            "JAX_PLATFORMS.\nWithout a card, try `make test-gpu-compile`, or GPU_FLAGS=--rehearse."
        )

    title = "# A rehearsal on CPU devices" if options.rehearse else "# maxjax on a GPU"
    options.report.parent.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    for number, (name, step) in enumerate(STEPS.items(), 1):
        seconds = end - time.monotonic() - _LEFT_FOR_EACH * (len(STEPS) - number)
        outcome = outcomes[name] = run(step, environment, seconds)
        print(f"{name}: {outcome.verdict}, {outcome.seconds:.0f} s", flush=True)
        options.report.write_text(as_markdown(f"{title}\n\n{machine}", outcomes), "utf-8")
    print(f"The report is in {options.report}.")
    return int(any(each.verdict != "passed" for each in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
