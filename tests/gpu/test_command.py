"""The command behind `make test-gpu`."""

import pytest

from tests.gpu import __main__ as command

pytestmark = pytest.mark.exhaustive


def test_it_refuses_to_run_without_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(SystemExit, match="JAX finds no GPU"):
        command.main(["--report", str(tmp_path / "report.md")])
    assert not list(tmp_path.iterdir())


def test_a_step_that_fails_or_hangs_loses_no_other(monkeypatch, tmp_path):
    steps = {"a": "print('so far'); import time; time.sleep(99)", "b": "1 / 0", "c": "print(42)"}
    monkeypatch.setattr(command, "STEPS", {name: ["-c", code] for name, code in steps.items()})
    monkeypatch.setattr(command, "_DESCRIBE", "print(1, 'a card')")
    monkeypatch.setattr(command, "SECONDS", 12)
    monkeypatch.setattr(command, "_LEFT_FOR_EACH", 5)
    assert command.main(["--report", str(tmp_path / "report.md")]) == 1
    report = (tmp_path / "report.md").read_text()
    for part in "a | ran out of time", "so far", "b | failed", "ZeroDivisionError", "c | passed":
        assert part in report
