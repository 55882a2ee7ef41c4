"""Mixtures of experts: a gate chooses a few MLPs for each token."""

from maxjax.graph.nn.moe.moe import MoE, MoEGate, MoEQuantized
from maxjax.graph.nn.moe.stacked_moe import GateUpFormat, StackedMoE, silu_activation

__all__ = ["GateUpFormat", "MoE", "MoEGate", "MoEQuantized", "StackedMoE", "silu_activation"]
