"""What layers that span devices need."""

from maxjax.nn.comm.allreduce import Signals

__all__ = ["Signals"]
