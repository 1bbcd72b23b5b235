"""What lowtide knows about each op. `table.py` has one entry for each, and `info` looks it up."""

from lowtide.graph.ops.record import Family, Kind, OpInfo, Scratch
from lowtide.graph.ops.table import info, info_of

__all__ = ["Family", "Kind", "OpInfo", "Scratch", "info", "info_of"]
