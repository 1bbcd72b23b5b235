"""Runs a whole model, or each of its layers, on one part of the batch at a time. docs/parts.md explains the scheme."""
