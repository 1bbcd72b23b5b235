"""Measured, not predicted: a step's memory and time, and whether its results are eager's."""
