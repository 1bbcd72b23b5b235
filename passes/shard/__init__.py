"""Running part of a graph a few rows at a time: a table of how each op splits, and one driver."""
