"""Times a random-weight model through the real engine, beside the device's limits and a peer."""

import importlib
import importlib.util
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import msgspec
import torch
from torch.nn import functional

from llama_serve.backends.compare import NUM_INPUTS, Bench, capture, count_cache_blocks, make_steps
from llama_serve.check.drive import Prompts, generate, make_engine
from llama_serve.check.rig import Rig
from llama_serve.check.table import Result
from llama_serve.host import available_memory_bytes
from llama_serve.layers.config import DecoderConfig
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ModelSource
from llama_serve.models import llama, qwen3_5, qwen3_5_moe, qwen3_moe
from llama_serve.models.registry import BY_MODEL_TYPE
from llama_serve.parallel.step import BLOCK_SIZE
from llama_serve.weights.checkpoint import EMBEDDING, HEAD
from llama_serve.weights.quantize_on_load import CHOICES
from llama_serve.weights.random import EXPERT, RepeatedExperts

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
    config: DecoderConfig
    workloads: dict[str, Workload]  # decode, prefill and batch
    probe_bytes: int  # far more than the device's caches hold
    probe_width: int  # of a square matmul
    model_type: str = "llama"
    period: int = 1  # The kinds of layer repeat after so many.
    turn: tuple[int, int] = (32_768, 128)  # an agent's cached tokens, and its new ones


LLAMA_8B = Scale(
    llama.Config(
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        max_position_embeddings=131_072,
        rope_theta=5e5,
        rope_scaling={
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    ),
    {
        "decode": Workload(1, 16, 128),
        "prefill": Workload(1, 2048, 1),
        "batch": Workload(64, 32, 128),
    },
    probe_bytes=1 << 30,
    probe_width=8192,
)
QWEN3_30B_A3B = replace(
    LLAMA_8B,
    model_type="qwen3_moe",
    config=qwen3_moe.Config(
        vocab_size=151_936,
        hidden_size=2048,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        max_position_embeddings=40_960,
        rope_theta=1e6,
    ),
)
QWEN3_8_27B = replace(
    LLAMA_8B,
    model_type="qwen3_5_text",
    period=4,
    config=qwen3_5.Config(
        hidden_size=5120,
        intermediate_size=17_408,
        num_hidden_layers=64,
        num_attention_heads=24,
        linear_num_value_heads=48,
        rope_theta=1e7,
    ),
)
QWEN3_6_35B_A3B = replace(
    QWEN3_8_27B, model_type="qwen3_5_moe_text", config=qwen3_5_moe.Config(rope_theta=1e7)
)


def bandwidth(scale: Scale, rig: Rig) -> Result:
    return Result("ok", f"{_bandwidth(scale, rig) / 1e9:,.0f} GB/s")


def matrix_rate(scale: Scale, rig: Rig) -> Result:
    return Result("ok", f"{_matrix_rate(scale, rig) / 1e12:.3g} TFLOP/s")


def ours(scale: Scale, name: str, quantize: str | None, rig: Rig) -> Result:
    """The aims are for a plain model with dense weights. Others only show their share."""
    config, workload = _fit(scale, quantize, rig), scale.workloads[name]
    source = _random_model(scale, config, quantize, rig)
    run = rig.hold((scale.model_type, quantize), lambda: _load(scale, source, rig))
    rate = _rate(rig, config, workload, run)
    rig.figures[scale.model_type, name, quantize] = rate
    detail = _describe(scale, config, workload, rate)
    if name == "batch":
        return Result("ok", detail)
    if name == "decode":
        share = rate * bytes_per_token(source, workload) / _bandwidth(scale, rig)
        aim, limit = DECODE_AIM, "bandwidth"
    else:
        share = rate * flops_per_token(source, workload) / _matrix_rate(scale, rig)
        aim, limit = PREFILL_AIM, "matrix rate"
    detail += f"; {share:.0%} of the {limit}"
    if source.whole.routings:
        return Result("ok", f"{detail}, by active weights")
    if quantize or source.whole.state_specs:
        return Result("ok", detail)
    return Result("ok" if share >= aim else "slow", f"{detail}, aim {aim:.0%}")


def short_turn(scale: Scale, rig: Rig) -> Result:
    """Time attention alone, since such a turn's matmuls are those of any prefill."""
    ops, (num_cached, num_new) = rig.backend(), scale.turn
    specs = _random_model(scale, scale.config, None, rig).whole.cache_specs
    spec, schedule, bench = specs[0], [[num_cached], [num_new]], Bench(ops, ops.dtype)
    cache = ops.cache(spec, count_cache_blocks(schedule))
    cache.blocks.normal_()
    qkv = bench.inputs(
        bench.random(NUM_INPUTS, spec.num_heads * spec.head_dim + spec.num_kv_values)
    )

    def forward(batch: object) -> torch.Tensor:
        x = qkv(batch)
        return [ops.attention(batch, x, None, cache, spec) for _ in specs][-1]

    run, (_, step) = capture(ops, forward, num_new), make_steps(schedule, NUM_INPUTS)
    time_s = rig.best_time_s(lambda: run(step), num_calls=5)
    flops = 4 * len(specs) * spec.num_heads * spec.head_dim * num_new * (num_cached + num_new / 2)
    share = flops / time_s / _matrix_rate(scale, rig)
    detail = f"{1000 * time_s:.1f} ms of attention for {num_new} tokens on {num_cached:,} cached"
    return Result("ok", f"{detail}; {share:.0%} of the matrix rate")


def peer(scale: Scale, name: str, rig: Rig) -> Result:
    if not importlib.util.find_spec("transformers"):
        return Result("skipped", "transformers is not installed")
    config, workload = _fit(scale, None, rig), scale.workloads[name]
    rate = _rate(rig, config, workload, rig.hold("peer", lambda: load_peer(config, rig)))
    detail = _describe(scale, config, workload, rate)
    if our_rate := rig.figures.get((scale.model_type, name, None)):
        detail += f"; ours is {our_rate / rate:.2f}x"
    return Result("ok", detail)


def bytes_per_token(source: ModelSource, workload: Workload) -> float:
    """What a decode step must read: the KV so far, and every active weight but the embedding.

    Recurrent state is both read and written.
    """
    whole = source.whole
    context = workload.num_prompt_tokens + workload.num_reply_tokens / 2
    total = context * whole.num_kv_values * source.checkpoint.dtype.itemsize
    total += 2 * whole.state_bytes
    top_k = max((routing.top_k for routing in whole.routings), default=0)
    for name, size in _tensor_bytes(source).items():
        is_idle = (expert := EXPERT.search(name)) and int(expert[1]) >= top_k
        total += 0 if is_idle or name == EMBEDDING else size
    return total


def _tensor_bytes(source: ModelSource) -> dict[str, float]:
    sizes, routers = {}, {part.name for part in source.whole.routers}
    for name, shape in source.whole.shapes.items():
        format = source.checkpoint.format_of(name)
        dtype = torch.float32 if name in routers else source.checkpoint.dtype
        sizes[name] = math.prod(shape) * (format.bytes_per_weight if format else dtype.itemsize)
    return sizes


def flops_per_token(source: ModelSource, workload: Workload) -> float:
    """In a prompt. Its mean token attends to half of it, and only its last meets the head."""
    queries = sum(spec.num_heads * spec.head_dim for spec in source.whole.cache_specs)
    return 2 * (source.whole.num_active_weights + queries * workload.num_prompt_tokens)


def load_peer(config: DecoderConfig, rig: Rig) -> Generate:
    """transformers' `generate` as it comes, on a model of the same shape."""
    transformers = importlib.import_module("transformers")
    values = {name: v for name, v in msgspec.to_builtins(config).items() if v is not None}
    shape = transformers.LlamaConfig(**values, eos_token_id=None)  # No reply may end early.
    with rig.device:
        model = transformers.AutoModelForCausalLM.from_config(shape, dtype=rig.target.dtype).eval()

    def run(prompts: Prompts, num_tokens: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=rig.device)
        texts = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=num_tokens, do_sample=False
        )
        return list(texts[:, ids.shape[1] :].tolist())

    return run


def _random_model(
    scale: Scale, config: DecoderConfig, quantize: str | None, rig: Rig
) -> ModelSource:
    family = BY_MODEL_TYPE[scale.model_type]
    source = ModelSource.random(family, config, rig.target.dtype, rig.device)
    if quantize:
        source = source.quantized(CHOICES[quantize], rig.device)
    return replace(source, checkpoint=RepeatedExperts(source.checkpoint))


def _load(scale: Scale, source: ModelSource, rig: Rig) -> Generate:
    workloads = scale.workloads.values()
    num_blocks = max(
        count * ((prompt + reply) // BLOCK_SIZE + 1) for count, prompt, reply in workloads
    )
    num_streams = scale.workloads["batch"].num_streams
    # Quantized weights are timed on one stream, and each bucket may have kernels to compile.
    model = Decoder(source, rig.backend(1 if source.list_formats() else num_streams))
    step_tokens = scale.workloads["prefill"].num_prompt_tokens
    pools = [num_blocks, *[num_streams] * model.cache.is_recurrent]
    return partial(generate, make_engine(model, pools, step_tokens, num_streams))


def _rate(rig: Rig, config: DecoderConfig, workload: Workload, run: Generate) -> float:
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


def _describe(scale: Scale, config: DecoderConfig, workload: Workload, rate: float) -> str:
    text = "{:,.1f} tokens/s ({} x {} in, {} out)".format(rate, *workload)
    if config != scale.config:
        kept, whole = config.num_hidden_layers, scale.config.num_hidden_layers
        text += f" with only {kept} of {whole} layers, to fit"
    return text


def _fit(scale: Scale, quantize: str | None, rig: Rig) -> DecoderConfig:
    """The model with as many of its layers as the memory holds, judged before any is loaded."""
    if "free" not in rig.figures:
        is_gpu = rig.device.type == "cuda"
        free = torch.cuda.mem_get_info(rig.device)[0] if is_gpu else available_memory_bytes()
        rig.figures["free"] = free
    fewest = msgspec.structs.replace(scale.config, num_hidden_layers=scale.period)
    source = _random_model(scale, fewest, quantize, rig)
    sizes, states = (
        _tensor_bytes(source),
        scale.workloads["batch"].num_streams * source.whole.state_bytes,
    )
    ends = sizes.pop(EMBEDDING) + sizes.pop(HEAD, 0)
    count = int((rig.figures["free"] - SPARE_BYTES - ends) / (sum(sizes.values()) + states))
    count = min(max(count, 1) * scale.period, scale.config.num_hidden_layers)
    return msgspec.structs.replace(scale.config, num_hidden_layers=count)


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
