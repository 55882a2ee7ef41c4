"""What `save` and `load` do with each kind of path, and when the file system fails."""

import errno
import os
import re
import resource
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from maxjax import InferenceSession, errors
from tests.support import compile_graph, tensor_type

NOBODY = 65534
AS_ROOT = os.geteuid() == 0


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Is saved and loaded once, since another user may be unable to import what that needs."""
    path = tmp_path_factory.mktemp("source") / "model"
    compile_graph(lambda x: x + 1, tensor_type(np.float32, [])).save(path)
    return load(path)


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "old.maxjax"
    path.write_bytes(b"old")
    return path


@pytest.fixture
def guarded(model):
    """As `old`, but for a user whom permissions bind."""
    if AS_ROOT:
        os.seteuid(NOBODY)
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "old.maxjax")
            path.write_bytes(b"old")
            yield path
    finally:
        if AS_ROOT:
            os.seteuid(0)


def load(path):
    return InferenceSession().load(path)


def assert_fails(action, path, kind, cause):
    with pytest.raises(kind, match=f"{re.escape(str(path))}.*{cause}") as caught:
        action(path)
    assert isinstance(caught.value, errors.ArgumentError) and isinstance(caught.value, OSError)
    assert ".saving-" not in str(caught.value)
    return caught.value


def assert_untouched(old):
    assert [file.read_bytes() for file in old.parent.iterdir()] == [b"old"]


def assert_holds_the_model(path):
    assert load(path)(np.float32(2))[0].item() == 3


@pytest.mark.parametrize(
    ("name", "kind", "in_save", "in_load"),
    [
        ("absent/model", FileNotFoundError, "no folder .*absent", "there is no file"),
        ("file/model", FileNotFoundError, "no folder .*file", "there is no file"),
        ("folder", OSError, "is a folder", "is a folder"),
        ("pipe", OSError, "a pipe", "a pipe"),
        ("loop", RuntimeError, "symbolic links", "symbolic links"),
        ("astray", FileNotFoundError, "no folder .*absent", "link to absent/model: there is no"),
        pytest.param("n" * 300, OSError, "name too long", "name too long", id="long"),
    ],
)
def test_a_path_that_cannot_be_a_file(model, tmp_path, name, kind, in_save, in_load):
    def contents():
        return {path: path.lstat().st_ino for path in tmp_path.rglob("*")}

    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "astray").symlink_to("absent/model")
    before = contents()
    assert_fails(model.save, tmp_path / name, kind, in_save)
    assert_fails(load, tmp_path / name, kind, in_load)
    assert contents() == before


def test_a_null_in_the_name(model):
    for action in model.save, load:
        with pytest.raises(errors.ArgumentError, match=r"'a\\x00b': .*null"):
            action("a\0b")


def test_the_working_folder_is_gone(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert_fails(model.save, "model", FileNotFoundError, "there is no folder")
    assert_fails(load, "model", FileNotFoundError, "there is no file")


@pytest.mark.parametrize(("folder", "file"), [(0o700, 0o400), (0o500, 0o600), (0o000, 0o600)])
def test_saving_without_permission(model, guarded, folder, file):
    guarded.chmod(file)
    guarded.parent.chmod(folder)
    assert_fails(model.save, guarded, PermissionError, "permission denied")
    guarded.parent.chmod(0o700)
    assert_untouched(guarded)


def test_loading_without_permission(guarded):
    for closed in guarded, guarded.parent:
        closed.chmod(0)
        assert_fails(load, guarded, PermissionError, "permission denied")
        closed.chmod(0o700)


def test_a_write_that_stops_halfway(model, old):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        error = assert_fails(model.save, old, OSError, "file too large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.errno == errno.EFBIG
    assert_untouched(old)


@pytest.mark.parametrize(
    ("step", "code", "cause"),
    [
        ("os.mkdir", errno.EROFS, "read-only file system"),
        ("os.fsync", errno.ENOSPC, "no space left"),
        ("os.replace", errno.EBUSY, "busy"),
        ("safetensors.numpy.save_file", None, "the disk is away"),
    ],
)
def test_a_failure_at_each_step_of_a_save(model, old, monkeypatch, step, code, cause):
    def fail(*_):
        raise OSError(code, os.strerror(code)) if code else OSError(cause)

    with monkeypatch.context() as patch:
        patch.setattr(step, fail)
        assert assert_fails(model.save, old, OSError, cause).errno == code
    assert_untouched(old)


def test_ctrl_c_during_a_save(model, old, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.save(old)
    assert_untouched(old)


def test_a_file_that_cannot_be_mapped(old, monkeypatch):
    def fail(*_):
        raise OSError(f"No such device (os error {errno.ENODEV})")

    monkeypatch.setattr(safetensors, "safe_open", fail)
    assert assert_fails(load, old, OSError, "device").errno == errno.ENODEV


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755], ids=oct)
def test_saving_over_a_file_keeps_its_mode(model, old, mode):
    old.chmod(mode)
    model.save(old)
    assert stat.S_IMODE(old.stat().st_mode) == mode
    assert_holds_the_model(old)


@pytest.mark.skipif(not AS_ROOT, reason="only root can give a file away")
def test_saving_over_a_file_keeps_its_owner(model, tmp_path):
    path = tmp_path / "model"
    path.touch()
    os.chown(path, NOBODY, NOBODY)
    model.save(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (NOBODY, NOBODY)


def test_a_new_file_has_the_usual_mode_and_any_legal_name(model, old):
    path = old.with_name("n" * 255)
    model.save(path)
    assert path.stat().st_mode == old.stat().st_mode
    assert_holds_the_model(path)


@pytest.mark.parametrize("target", ["old.maxjax", "new.maxjax"])
def test_saving_through_a_link_keeps_the_link(model, old, target):
    link = old.with_name("latest")
    link.symlink_to(target)
    model.save(link)
    assert link.readlink() == Path(target)
    assert_holds_the_model(old.with_name(target))
