"""Times the kernels beside the fastest PyTorch."""
