"""The Triton kernels, each beside the function that launches it."""
