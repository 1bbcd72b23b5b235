"""Keeping plans, and running them under autograd."""
