"""Fixtures for the tests of the command."""

from types import SimpleNamespace

import pytest

from maxjax.collectives import __main__ as command
from maxjax.collectives._command import measuring, routes, sweeping


@pytest.fixture(autouse=True)
def _without_the_variables_of_nccl_tests(monkeypatch):
    for name in ("SPLIT", "SPLIT_MASK", "MIN_BW"):
        monkeypatch.delenv(f"NCCL_TESTS_{name}", raising=False)


@pytest.fixture
def run(capsys, monkeypatch):
    """Returns the exit status, the table's rows and all the text, of which stdout comes last."""
    monkeypatch.setattr(command, "accelerator_count", lambda: 0)

    def run(arguments, *more):
        try:
            status = command.main(["-g", "4", "-n", "1", "-w", "0", *arguments.split(), *more])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return status, [line.split() for line in out.splitlines() if line[0] != "#"], err + out

    return run


@pytest.fixture
def intercept(monkeypatch):
    """Passes the result of each operation through `change(trial, result)`."""

    def intercept(change):
        def changed(trial, make=routes.route):
            route = make(trial)
            return route._replace(run=lambda buffers: change(trial, route.run(buffers)))

        monkeypatch.setattr(routes, "route", changed)

    return intercept


@pytest.fixture
def clock(monkeypatch, intercept):
    """A clock that only operations move, each by `cost(trial)` seconds: at first 1 ms."""
    clock = SimpleNamespace(now=0.0, cost=lambda trial: 1e-3)

    def timed(trial, result):
        clock.now += clock.cost(trial)
        return result

    intercept(timed)
    monkeypatch.setattr(measuring, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(sweeping, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock
