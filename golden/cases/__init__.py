"""The cases, one topic a file. Importing this package registers them all."""

import importlib
import pkgutil

from golden.case import CASES

__all__ = ["CASES"]

for topic in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{topic.name}")
