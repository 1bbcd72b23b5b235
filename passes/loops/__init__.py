"""The tiler, which runs part of a graph a few rows at a time, and the proposers that choose the rows."""
