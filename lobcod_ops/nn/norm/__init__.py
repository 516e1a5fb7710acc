"""The search for a convolution's spectral norm: its plan, and its implementations in PyTorch, C++ and Triton."""
