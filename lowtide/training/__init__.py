"""Explicit loops over more data than one step can hold: mini-batches of a data set, windows of a sequence."""
