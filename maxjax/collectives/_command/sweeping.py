"""Measures the planned trials, once or until `--duration` is over, and prints as it goes."""

import argparse
import dataclasses
import functools
import itertools
import sys
import time
from collections.abc import Sequence

from maxjax.collectives._command import measuring, progress, report, routes, stragglers, verdict
from maxjax.collectives._command.job import from_all_processes, say
from maxjax.collectives._command.rows import Row
from maxjax.collectives._command.stragglers import Stragglers
from maxjax.collectives._command.trials import Trial
from maxjax.collectives._command.verdict import Limits, Table

_RETIMINGS = 2  # a busy host slows anything once, and a bad part is slow every time


class Sweeper:
    def __init__(self, options: argparse.Namespace, limits: Limits) -> None:
        self.options, self.limits = options, limits
        # Without the cache, every pass would compile again.
        self.route = functools.cache(routes.route) if options.duration else routes.route
        self.schedule = measuring.Schedule(
            options.iters, options.warmup_iters, options.agg_iters, options.average
        )

    def run(self, plan: Sequence[Sequence[Trial]]) -> list[Table]:
        tables = self._passes(plan)
        if len(tables) > 1 and any(table.failures for table in tables):
            # A script that reads only the last lines must not find a later table's OK.
            say(f"#\n# All operations\n{report.footers(tables, self.limits)}")
        return tables

    def _passes(self, plan: Sequence[Sequence[Trial]]) -> list[Table]:
        start, duration, tables = time.monotonic(), self.options.duration, []
        for trials in plan:
            say(report.heading(trials))
            tables.append(self._conclude(self._sweep(trials, 0), is_final=duration is None))
        if duration is None:
            return tables
        results = [table.rows for table in tables]
        for number in itertools.count(1):
            if from_all_processes(time.monotonic() - start).max() >= duration:
                break
            results = [
                list(map(Row.followed_by, rows, self._sweep(trials, number)))
                for rows, trials in zip(results, plan, strict=True)
            ]
        say(report.spreads([row for rows in results for row in rows]))
        tables = []
        for rows in results:
            say(f"#\n# {rows[0].trial.name}, over all passes")
            tables.append(self._conclude(rows, is_final=True))
        return tables

    def _measure(self, trial: Trial, seeds: range) -> Row:
        with progress.doing(f"measuring {trial}"):
            return measuring.measure(trial, self.route(trial), self.schedule, seeds)

    def _sweep(self, trials: Sequence[Trial], number: int) -> list[Row]:
        checks, rows = self.options.check, []
        for trial in trials:
            rows.append(self._measure(trial, range(1 + number * checks, 1 + (number + 1) * checks)))
            if trial.in_place and not number:
                say(report.line(rows[-2], rows[-1], self.options.dtypes[trial.dtype]))
            for fault in report.faults(rows[-1]):
                say(fault)
        for _ in range(_RETIMINGS):
            for row in stragglers.slow_transfers(rows):
                again = self._measure(row.trial, range(0))
                if again.time_us < row.time_us:
                    rows[rows.index(row)] = dataclasses.replace(again, faults=row.faults)
        return rows

    def _stragglers(self, rows: Sequence[Row]) -> Stragglers:
        largest, iterations = rows[-1].trial, rows[-1].iterations.count
        too_few = iterations < stragglers.FEWEST_ITERATIONS or len(largest.devices) < 2
        if largest.is_transfer or too_few:
            return Stragglers()
        # In place, a rank alone might have nothing to do.
        trial = dataclasses.replace(largest, in_place=False)
        rounds = max(self.schedule.iterations, stragglers.FEWEST_ITERATIONS)
        schedule = self.schedule._replace(iterations=rounds)
        with progress.doing(f"timing each rank alone at {trial}"):
            alone = measuring.measure_alone(trial, self.route, schedule)
            for _ in range(_RETIMINGS):
                if stragglers.slow_ranks(alone):
                    alone = alone.followed_by(measuring.measure_alone(trial, self.route, schedule))
        return stragglers.find(rows, alone)

    def _conclude(self, rows: Sequence[Row], is_final: bool) -> Table:
        """Prints the end of a table, with the footers last even if stderr is merged in."""
        table = Table(rows, self._stragglers(rows), verdict.failures(rows, self.limits))
        for line in report.findings(table, self.options.split):
            say(line)
        if is_final:
            for failure in table.failures:
                print(f"# FAILED: {failure}\n", end="", file=sys.stderr, flush=True)
        say(report.footers([table], self.limits))
        return table
