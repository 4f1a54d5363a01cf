"""Times a random-weight model through the real engine, beside the device's limits and a peer."""

import dataclasses
import importlib
import importlib.util
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from llama_serve.check.drive import Prompts, generate, make_engine
from llama_serve.check.rig import Rig
from llama_serve.check.table import Result
from llama_serve.host import available_memory_bytes
from llama_serve.models.decoder import Decoder
from llama_serve.parallel.step import BLOCK_SIZE
from llama_serve.weights.checkpoint import Checkpoint
from llama_serve.weights.config import EMBEDDING, HEAD, ModelConfig
from llama_serve.weights.quantize_on_load import CHOICES, QuantizingCheckpoint
from llama_serve.weights.random import RandomCheckpoint
from llama_serve.weights.rope import Rope

DECODE_AIM = 0.75  # of the bandwidth
PREFILL_AIM = 0.6  # of the matrix rate
SPARE_BYTES = 3 << 30  # for loading, the KV cache and activations

Generate = Callable[[Prompts, int], list[list[int]]]


class Workload(NamedTuple):
    num_streams: int
    num_prompt_tokens: int
    num_reply_tokens: int


@dataclass(frozen=True)
class Scale:
    config: ModelConfig
    workloads: dict[str, Workload]  # decode, prefill and batch
    probe_bytes: int  # far more than the device's caches hold
    probe_width: int  # of a square product


LLAMA_8B = Scale(
    ModelConfig(
        vocab_size=128_256,
        hidden_size=4096,
        ffn_size=14_336,
        num_layers=32,
        num_heads=32,
        num_kv_heads=8,
        head_dim=128,
        norm_eps=1e-5,
        rotary=Rope(rope_type="llama3", rope_theta=5e5, factor=8.0),
        trained_seq_len=131_072,
        windows=(None,) * 32,
    ),
    {
        "decode": Workload(1, 16, 128),
        "prefill": Workload(1, 2048, 1),
        "batch": Workload(64, 32, 128),
    },
    probe_bytes=1 << 30,
    probe_width=8192,
)


def bandwidth(scale: Scale, rig: Rig) -> Result:
    return Result("ok", f"{_bandwidth(scale, rig) / 1e9:,.0f} GB/s")


def matrix_rate(scale: Scale, rig: Rig) -> Result:
    return Result("ok", f"{_matrix_rate(scale, rig) / 1e12:.3g} TFLOP/s")


def ours(scale: Scale, name: str, quantize: str | None, rig: Rig) -> Result:
    """The aims are for dense weights; quantized ones only show their share."""
    config, workload = _fit(scale, rig), scale.workloads[name]
    checkpoint: Checkpoint = RandomCheckpoint(config, rig.target.dtype, rig.device)
    if quantize:
        checkpoint = QuantizingCheckpoint(checkpoint, CHOICES[quantize], rig.device)
    run = rig.hold(quantize, lambda: _load(scale, checkpoint, rig))
    rate = _rate(rig, config, workload, run)
    rig.figures[name, quantize] = rate
    detail = _describe(scale, config, workload, rate)
    if name == "batch":
        return Result("ok", detail)
    if name == "decode":
        share = rate * bytes_per_token(checkpoint, workload) / _bandwidth(scale, rig)
        aim, limit = DECODE_AIM, "bandwidth"
    else:
        share = rate * flops_per_token(config, workload) / _matrix_rate(scale, rig)
        aim, limit = PREFILL_AIM, "matrix rate"
    detail += f"; {share:.0%} of the {limit}"
    if quantize:
        return Result("ok", detail)
    return Result("ok" if share >= aim else "slow", f"{detail}, aim {aim:.0%}")


def peer(scale: Scale, name: str, rig: Rig) -> Result:
    if not importlib.util.find_spec("transformers"):
        return Result("skipped", "transformers is not installed")
    config, workload = _fit(scale, rig), scale.workloads[name]
    rate = _rate(rig, config, workload, rig.hold("peer", lambda: load_peer(config, rig)))
    detail = _describe(scale, config, workload, rate)
    if our_rate := rig.figures.get((name, None)):
        detail += f"; ours is {our_rate / rate:.2f}x"
    return Result("ok", detail)


def bytes_per_token(checkpoint: Checkpoint, workload: Workload) -> float:
    """What a decode step must read: the KV so far, and every weight but the embedding."""
    config, itemsize = checkpoint.config, checkpoint.dtype.itemsize
    context = workload.num_prompt_tokens + workload.num_reply_tokens / 2
    total = context * 2 * config.num_layers * config.num_kv_heads * config.head_dim * itemsize
    for name, shape in config.tensor_shapes().items():
        if name != EMBEDDING:
            format = checkpoint.format_of(name)
            total += math.prod(shape) * (format.bytes_per_weight if format else itemsize)
    return total


def flops_per_token(config: ModelConfig, workload: Workload) -> float:
    """In a prompt. Its mean token attends to half of it, and only its last meets the head."""
    queries = config.num_layers * config.num_heads * config.head_dim
    return 2 * (_count_layer_weights(config) + queries * workload.num_prompt_tokens)


def load_peer(config: ModelConfig, rig: Rig) -> Generate:
    """transformers' `generate` as it comes, on a model of the same shape."""
    transformers = importlib.import_module("transformers")
    shape = transformers.LlamaConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.ffn_size,
        num_hidden_layers=config.num_layers,
        num_attention_heads=config.num_heads,
        num_key_value_heads=config.num_kv_heads,
        head_dim=config.head_dim,
        max_position_embeddings=config.trained_seq_len,
        eos_token_id=None,  # No reply may end early.
    )
    with rig.device:
        model = transformers.AutoModelForCausalLM.from_config(shape, dtype=rig.target.dtype).eval()

    def run(prompts: Prompts, num_tokens: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=rig.device)
        texts = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=num_tokens, do_sample=False
        )
        return list(texts[:, ids.shape[1] :].tolist())

    return run


def _load(scale: Scale, checkpoint: Checkpoint, rig: Rig) -> Generate:
    workloads = scale.workloads.values()
    num_blocks = max(
        count * ((prompt + reply) // BLOCK_SIZE + 1) for count, prompt, reply in workloads
    )
    num_streams = scale.workloads["batch"].num_streams
    # Quantized weights are timed on one stream, and each bucket may have kernels to compile.
    model = Decoder(checkpoint, rig.backend(1 if checkpoint.format_of(HEAD) else num_streams))
    step_tokens = scale.workloads["prefill"].num_prompt_tokens
    return partial(generate, make_engine(model, num_blocks, step_tokens, num_streams))


def _rate(rig: Rig, config: ModelConfig, workload: Workload, run: Generate) -> float:
    """Tokens a second from start to end: the replies', or the prompt's if it is all the work."""
    num_streams, num_prompt_tokens, num_reply_tokens = workload
    rng = random.Random(0)
    prompts = [
        rng.choices(range(config.vocab_size), k=num_prompt_tokens) for _ in range(num_streams)
    ]

    def complete() -> None:
        lengths = set(map(len, run(prompts, num_reply_tokens)))
        assert lengths == {num_reply_tokens}, f"replies of {lengths} tokens"

    counted = num_reply_tokens if num_reply_tokens > 1 else num_prompt_tokens
    return num_streams * counted / rig.best_time_s(complete)


def _describe(scale: Scale, config: ModelConfig, workload: Workload, rate: float) -> str:
    text = "{:,.1f} tokens/s ({} x {} in, {} out)".format(rate, *workload)
    if config != scale.config:
        text += f" with only {config.num_layers} of {scale.config.num_layers} layers, to fit"
    return text


def _fit(scale: Scale, rig: Rig) -> ModelConfig:
    """The model with as many of its layers as the memory holds, judged before any is loaded."""
    if "free" not in rig.figures:
        is_gpu = rig.device.type == "cuda"
        free = torch.cuda.mem_get_info(rig.device)[0] if is_gpu else available_memory_bytes()
        rig.figures["free"] = free
    config = scale.config
    room = (rig.figures["free"] - SPARE_BYTES) / rig.target.dtype.itemsize
    room -= 2 * config.vocab_size * config.hidden_size
    count = int(room / _count_layer_weights(config) * config.num_layers)
    count = min(max(count, 1), config.num_layers)
    return dataclasses.replace(config, num_layers=count, windows=config.windows[:count])


def _count_layer_weights(config: ModelConfig) -> int:
    shapes = config.tensor_shapes().items()
    return sum(math.prod(shape) for name, shape in shapes if name not in (EMBEDDING, HEAD))


def _bandwidth(scale: Scale, rig: Rig) -> float:
    """Bytes a second: the better of a sum, and a copy that counts both reading and writing."""
    if "bandwidth" not in rig.figures:
        source, copy = torch.rand(2, scale.probe_bytes // 4, device=rig.device)
        sum_s = rig.best_time_s(source.sum, num_calls=20)
        copy_s = rig.best_time_s(lambda: copy.copy_(source), num_calls=20)
        rig.figures["bandwidth"] = source.nbytes / min(sum_s, copy_s / 2)
    return rig.figures["bandwidth"]


def _matrix_rate(scale: Scale, rig: Rig) -> float:
    """Operations a second, on random values: zeros draw less power, and so run faster."""
    if "matrix rate" not in rig.figures:
        width = scale.probe_width
        x, weights = torch.randn(2, width, width, dtype=rig.target.dtype, device=rig.device)
        product_s = rig.best_time_s(lambda: functional.linear(x, weights), num_calls=10)
        rig.figures["matrix rate"] = 2 * width**3 / product_s
    return rig.figures["matrix rate"]
