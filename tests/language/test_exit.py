"""A process may end at any moment after a call."""

import subprocess
import sys

_PROGRAM = """
import threading, time, types
from maxjax.models._scheduling import Scheduler

is_dropped = threading.Event()

class SlowToFree(Scheduler):
    def _work(self):
        is_dropped.wait()

    def __del__(self):
        time.sleep(0.5)
        print("freed")

SlowToFree(types.SimpleNamespace(pool=types.SimpleNamespace(pages=1))).submit([])
is_dropped.set()
"""


def test_it_waits_for_a_thread_that_frees_a_dropped_model():
    """Python would stop that thread inside XLA's destructors, which aborts the process."""
    result = subprocess.run([sys.executable, "-c", _PROGRAM], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "freed\n"), result.stderr
