"""The tuned GPU path: Triton kernels, cuBLAS, and CUDA graphs with NCCL inside."""
