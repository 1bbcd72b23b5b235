"""What a device and an executor do with a graph: its segments, its kernels and their scratch memory."""
