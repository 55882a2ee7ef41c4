"""Keeps compiled programs on disk, through JAX's persistent cache."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from maxjax.errors import ArgumentError, UsageError


def keep_programs_in(folder: str | os.PathLike[str] | None) -> None:
    """JAX has one cache for the process, so this holds for all that is compiled from now on."""
    if folder is None and not (folder := os.environ.get("MAXJAX_CACHE")):
        return
    if not isinstance(folder, str | os.PathLike):
        raise UsageError(f"cache must be the path of a folder, got {type(folder).__name__}.")
    path = Path(folder).expanduser().absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)  # whoever writes there can run code
    except OSError as error:
        raise ArgumentError(f"{path} cannot be the cache's folder: {error.strerror}.") from None
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_compilation_cache_dir"] != str(path):
        compilation_cache.set_cache_dir(str(path))
        compilation_cache.reset_cache()  # JAX looks for its folder only once
