"""Compiled programs outlive their process, in a folder that the user names."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from maxjax import InferenceSession, MaxjaxError

PROGRAM = """
import sys, jax, numpy as np, maxjax
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
jax.numpy.ones(1)  # JAX decides at its first compilation whether it has a cache
if sys.argv[1:]:
    maxjax.InferenceSession(cache=sys.argv[1])
model = maxjax.compile(lambda x: x * x, maxjax.TensorType("int32", [2]))
print(model(np.array([2, 3], "int32")).tolist(), "/jax/compilation_cache/cache_hits" in events)
"""


def run(*arguments, **variables):
    command, environment = [sys.executable, "-c", PROGRAM, *arguments], os.environ | variables
    return subprocess.check_output(command, env=environment, text=True).strip()


def test_a_later_process_reads_the_program_or_compiles_a_damaged_one(tmp_path):
    folder = tmp_path / "new" / "my cache"
    assert run(folder) == "[4, 9] False"
    assert run(MAXJAX_CACHE=folder.as_uri()) == "[4, 9] True"
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:100])
    assert run(folder) == "[4, 9] False"


@pytest.mark.parametrize("url", ["gs://bucket/cache", Path("s3://bucket"), "file://other/cache"])
def test_a_remote_url_is_refused(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MaxjaxError, match="got the URL"):
        InferenceSession(cache=url)
    assert not list(tmp_path.iterdir())


def test_a_file_cannot_be_the_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(MaxjaxError, match="file cannot be the cache's folder"):
        InferenceSession(cache=tmp_path / "file")
