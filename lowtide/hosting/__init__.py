"""Tensors that wait on the host, and seem to be on their device. docs/offloading.md says what users see."""
