"""The tuned CPU back end: C++ kernels, and the Python that builds and calls them."""
