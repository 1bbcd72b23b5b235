"""Repeated layers: finding them, folding them into one body for the passes, and unfolding the result.

docs/layers.md explains the scheme.
"""
