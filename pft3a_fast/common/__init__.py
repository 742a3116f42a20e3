"""Definitions that `ops` and `reference` share, as the CPU and CUDA kernels share csrc/common."""
