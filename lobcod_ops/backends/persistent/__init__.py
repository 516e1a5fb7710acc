"""A persistent CUDA kernel for thin layers: a whole loop of steps, or its backward, is one launch."""
