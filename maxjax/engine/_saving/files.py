"""Replaces a file whole or not at all, and explains what the file system refuses.

Import it on first use: `import maxjax` does not load safetensors.
"""

import contextlib
import errno
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError

from maxjax.errors import ArgumentError, CompileError

Action = Literal["save", "load"]


class FileSystemError(ArgumentError, CompileError, OSError):
    """The file system cannot write or read a model's file."""


class NoSuchPathError(FileSystemError, FileNotFoundError):
    """A model's file, or the folder for it, does not exist."""


class NoPermissionError(FileSystemError, PermissionError):
    """A model's file, or its folder, is closed to this user."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which then takes the place of the file that `path` leads to."""
    with _explaining("save", path):
        old = None
        with contextlib.suppress(FileNotFoundError):
            old = _check_file("save", path, os.O_WRONLY)  # a rename would ignore its protection
        target = Path(os.path.realpath(path))
        with tempfile.TemporaryDirectory(
            dir=target.parent, prefix=".saving-", ignore_cleanup_errors=True
        ) as folder:
            draft = Path(folder, "model")
            draft.touch()
            wanted = old or draft.stat()
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            _set_access(draft, wanted)  # safetensors makes its files private
            draft.replace(target)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    with _explaining("load", path):
        _check_file("load", path, os.O_RDONLY)  # safetensors says "no such file" for any cause
        yield


def _check_file(action: Action, path: Path, flags: int) -> os.stat_result:
    refusal = NoSuchPathError if action == "load" else FileSystemError
    try:
        status = path.stat()
    except ValueError as error:  # a null character, or one with no encoding
        raise refusal(f"cannot {action} {str(path)!r}: {error}.") from None
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a device, a pipe or a socket"
        raise refusal(f"cannot {action} {path}: it is {kind}.\nGive the name of a file.")
    os.close(os.open(path, flags))
    return status


def _set_access(file: Path, wanted: os.stat_result) -> None:
    if hasattr(os, "chown"):
        for owner, group in (-1, wanted.st_gid), (wanted.st_uid, -1):
            with contextlib.suppress(OSError):  # only root may give a file to anyone
                os.chown(file, owner, group)
    file.chmod(stat.S_IMODE(wanted.st_mode))


@contextlib.contextmanager
def _explaining(action: Action, path: Path) -> Iterator[None]:
    try:
        yield
    except FileSystemError:
        raise
    except (OSError, SafetensorError) as error:
        quoted = re.search(r"\(os error (\d+)\)", str(error))  # safetensors sets no errno
        code = int(quoted[1]) if quoted else getattr(error, "errno", None)
        kind, cause = _diagnose(action, path, code)
        link = f", a link to {os.readlink(path)}" if os.path.islink(path) else ""
        refusal = kind(f"cannot {action} {path}{link}: {cause or error}")
        refusal.errno = code
        raise refusal from error


def _diagnose(action: Action, path: Path, code: int | None) -> tuple[type[FileSystemError], str]:
    cause = f"{os.strerror(code).lower()}." if code else ""
    if code in (errno.ENOENT, errno.ENOTDIR):
        if action == "load":
            return NoSuchPathError, "there is no file there.\nload takes a Graph, or a saved model."
        folder = (path.parent / path.readlink() if os.path.islink(path) else path).parent
        return NoSuchPathError, f"there is no folder {folder}.\nCreate it first."
    if code in (errno.EACCES, errno.EPERM):
        if action == "load":
            return NoPermissionError, cause
        return NoPermissionError, f"{cause}\nBoth the file and its folder must be writable."
    if code == errno.ELOOP:
        return NoSuchPathError, cause
    if action == "load":
        return FileSystemError, cause
    return FileSystemError, cause and f"{cause}\nWhat was at the path is unchanged."
