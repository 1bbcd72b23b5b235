"""Dynamo traces the first layers of a stack, and the rest are copied from them. docs/layers.md explains the scheme."""
