"""Repeated layers: finding them, folding them into one body for the passes, and unfolding the result.

docs/architecture.md explains the scheme.
"""
