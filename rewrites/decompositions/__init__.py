"""Definitions of composite ops that replace torch's own while a graph is traced."""
