"""Keeps tensors on the host while the device does not need them. `lowtide/graph/transfers.py` has the ops."""
