"""What layers that span devices need."""

from maxjax.graph.nn.comm.allreduce import Allreduce, Signals

__all__ = ["Allreduce", "Signals"]
