"""Compiles a model for a GPU on a machine that has none."""

from maxjax._dry_run.compiling import dry_run
from maxjax._dry_run.report import Collective, DryRun

__all__ = ["Collective", "DryRun", "dry_run"]
