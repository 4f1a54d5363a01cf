"""The tuned GPU path: Triton kernels, cuBLAS, and CUDA graphs with NCCL inside."""

import os

# From 3.10 on, Triton makes fused multiply-adds only when asked.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
