"""Nothing is loaded from where another user can write, by lowtide or by Inductor."""

import os
import tempfile
from pathlib import Path

import pytest
import torch
from torch._inductor import codecache

import lowtide
from lowtide import errors
from lowtide.cache.folder import private_folder
from lowtide.cache.store import Entry
from lowtide.compat.caches import default_inductor_folder, inductor_folder

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's permissions")
NOBODY = 65534


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "above" / "cache").mkdir(parents=True)
    (folder / "kernel.so").touch()
    for path in (folder.parent, folder, folder / "kernel.so"):
        path.chmod(0o755)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(errors, "_warned", set())
    for name in ("_HEADER_DIR", "_HEADER_LOCK_DIR"):
        monkeypatch.setattr(codecache, name, getattr(codecache, name))
    return folder


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, NOBODY, NOBODY)


def open_up(path):
    path.chmod(0o777)


@pytest.mark.parametrize("part", [".", "..", "kernel.so"])
@pytest.mark.parametrize("expose", [give_away, open_up])
def test_inductor_leaves_a_folder_that_another_user_can_change(folder, expose, part):
    expose(folder / part)
    with pytest.warns(lowtide.LowtideWarning, match=f"another user can write {(folder / part).resolve()}"):
        lowtide.apply_passes(lambda x: x.sin(), executor="aten", strict=True)(torch.ones(2))
    assert inductor_folder() == private_folder() != folder
    assert inductor_folder().stat().st_mode & 0o077 == 0


@pytest.mark.filterwarnings("error")
def test_a_folder_stays_if_nobody_else_can_enter_or_replace_it(folder):
    folder.parent.chmod(0o1777)
    folder.chmod(0o700)
    open_up(folder / "kernel.so")
    assert private_folder() == folder


@pytest.mark.filterwarnings("error")
def test_a_default_folder_that_is_not_private_gives_way_to_one_at_home(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    open_up(inductor_folder())
    monkeypatch.setenv("TRITON_CACHE_DIR", str(default_inductor_folder() / "triton"))
    assert private_folder() == inductor_folder() == tmp_path / "home" / "lowtide"
    for other in (codecache._HEADER_DIR, os.environ["TRITON_CACHE_DIR"]):
        assert Path(other).parent == inductor_folder()


@pytest.mark.parametrize("expose", [give_away, open_up])
def test_an_entry_that_another_user_can_change_is_a_miss(folder, expose):
    entry, usual = Entry("plan", "key"), os.umask(0)
    try:
        entry.save("content")
    finally:
        os.umask(usual)
    assert entry.load() == "content"
    expose(folder / "lowtide" / "key.plan")
    assert entry.load() is None
