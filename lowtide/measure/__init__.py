"""Measures a step's memory and time by running it, and compares its results with eager's."""
