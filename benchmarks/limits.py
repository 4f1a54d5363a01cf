"""The machine's limits, as limits.cpp measures them, and how much of them a score uses."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.assets import HERE, Model
from benchmarks.workloads import Workload

# Tuned for some processors, GCC would split each multiply-add in two unless told otherwise.
FLAGS = "-std=c++17 -O2 -march=native -pthread -ffp-contract=fast --param=avoid-fma-max-bits=0"


@dataclass(frozen=True)
class Limits:
    read_bytes_per_s: float
    multiply_adds_per_s: float

    def describe_share(self, workload: Workload, model: Model, tokens_per_s: float) -> str:
        if workload.timed == "decode":
            share = tokens_per_s * bytes_per_token(workload, model) / self.read_bytes_per_s
            return f"{share:.0%} of bandwidth"
        share = tokens_per_s * multiply_adds_per_token(workload, model) / self.multiply_adds_per_s
        return f"{share:.0%} of multiply-adds"


def measure_limits(num_threads: int) -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "limits"
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *FLAGS.split(), HERE / "limits.cpp", "-o", program], check=True)
        return Limits(*map(float, subprocess.check_output([program, str(num_threads)]).split()))


def bytes_per_token(workload: Workload, model: Model) -> float:
    """What one decode step must read: every weight, and the KV cache at its mean length."""
    context = workload.num_prompt_tokens + workload.num_reply_tokens / 2
    return model.weight_bytes + context * model.kv_bytes_per_token


def multiply_adds_per_token(workload: Workload, model: Model) -> float:
    """The arithmetic behind each scored token, when a shared prefix is computed once."""

    def layers(num_tokens: int) -> int:
        # Token n meets n keys and n values, and those sum to about the square of the length.
        products = num_tokens * (model.num_weights - model.num_head_weights)
        return products + num_tokens**2 * model.query_width

    shared = layers(workload.num_shared_tokens)
    length = workload.num_prompt_tokens + workload.num_reply_tokens - 1  # the last is not fed back
    own = layers(length) - shared + workload.num_reply_tokens * model.num_head_weights
    total = shared + workload.num_clients * own
    if workload.timed == "prefill":
        return total / workload.num_prompt_tokens
    return total / (workload.num_clients * workload.num_reply_tokens)
