"""Dynamo traces the first layers of a stack, and the rest are copied from them. See docs/architecture.md."""
