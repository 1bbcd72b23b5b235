"""Placement: offsets in one arena for buffers with known lifetimes."""

from lowtide.passes.place.check import PlacementError, check_offsets
from lowtide.passes.place.plan import DEFAULT_TIME_LIMIT, METHODS, Method, Plan, plan_offsets

__all__ = ["DEFAULT_TIME_LIMIT", "METHODS", "Method", "PlacementError", "Plan", "check_offsets", "plan_offsets"]
