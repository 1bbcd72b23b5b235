"""Builds the backward graphs that run: the planned one, and its variants for other tangents or an existing `.grad`."""
