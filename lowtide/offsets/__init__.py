"""Placement: offsets in one arena for buffers with known lifetimes."""

from lowtide.offsets.check import PlacementError, check_offsets
from lowtide.offsets.plan import DEFAULT_TIME_LIMIT, METHODS, Method, Plan, plan_offsets

__all__ = ["DEFAULT_TIME_LIMIT", "METHODS", "Method", "PlacementError", "Plan", "check_offsets", "plan_offsets"]
