"""Predictions of the memory and the time that a graph takes."""
