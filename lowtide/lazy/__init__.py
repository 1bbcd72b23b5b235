"""Lazy tensors: wide outputs that record the ops that they are given, and take no memory unless they must be whole."""
