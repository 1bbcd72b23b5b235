"""A package missing from pyproject.toml works in a checkout and is absent from the wheel."""

import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # installed with pytest

ROOT = Path(__file__).parent.parent


def test_every_folder_of_source_is_a_listed_package():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders = {
        ".".join((package, *source.parent.relative_to(ROOT / top).parts)): source.parent
        for package, top in settings["package-dir"].items()
        for source in (ROOT / top).rglob("*.py")
    }
    assert sorted(settings["packages"]) == sorted(folders)
    assert [name for name, folder in folders.items() if not (folder / "__init__.py").exists()] == []
