"""Compiling is slow, so by default each path through a kernel is compiled for one card or two.

With `KERNELS=all`, the tests take more cards for each, and optimize every C++ build fully.
"""

import os

IS_SWEEP = os.getenv("KERNELS") == "all"
