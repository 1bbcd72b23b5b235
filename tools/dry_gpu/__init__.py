"""The CUDA build of torch on a stand-in for the GPU's driver. docs/gpu.md says what that checks."""
