"""Keeps compiled programs on disk, through JAX's persistent cache."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import jax
from jax.experimental.compilation_cache import compilation_cache

from maxjax.errors import ArgumentError, UsageError


def _local_path(name: str) -> Path:
    if not re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", name):  # one slash, as a Path leaves of two
        return Path(name)
    url = urlsplit(name, allow_fragments=False)
    if url.scheme != "file" or url.netloc not in ("", "localhost") or url.query or not url.path:
        raise ArgumentError(
            f"the cache must be a folder of this machine, got the URL {name}.\n"
            "For a bucket, set JAX's own JAX_COMPILATION_CACHE_DIR instead."
        )
    return Path(unquote(url.path))


def keep_programs_in(folder: str | os.PathLike[str] | None) -> None:
    """Points JAX's one cache at a folder, for all that the process compiles from now on."""
    if folder is None and not (folder := os.environ.get("MAXJAX_CACHE")):
        return
    if not isinstance(folder, str | os.PathLike):
        raise UsageError(f"cache must be the path of a folder, got {type(folder).__name__}.")
    path = _local_path(os.fspath(folder)).expanduser().absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)  # whoever writes there can run code
    except OSError as error:
        raise ArgumentError(f"{path} cannot be the cache's folder: {error.strerror}.") from None
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_compilation_cache_dir"] != str(path):
        compilation_cache.set_cache_dir(str(path))
        compilation_cache.reset_cache()  # JAX looks for its folder only once
