"""Real values on the stand-in GPU: its memory is the host's, so the CPU can fill it."""
