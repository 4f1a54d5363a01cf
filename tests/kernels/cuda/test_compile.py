"""What the back end launches at real models' shapes compiles for real cards, and only once."""

import torch

from llama_serve.quant.format import FORMATS
from tests.kernels.cuda import compiler
from tests.kernels.cuda.compiler import EVERY_TARGET, GREATEST, LEAST
from tests.kernels.cuda.shapes import SHAPES
from tests.kernels.sweep import IS_SWEEP

KERNELS = {"_add_norm", "_rotate_and_cache", "_attend", "_merge", "_act_and_mul"}
EXPERT_KERNELS = {"_route", "_sort", "_grouped_matmul", "_add_results"}
LATENT_KERNELS = {"_rotate_and_cache_latent"}
HYBRID_KERNELS = {"_causal_conv", "_run_tokens", "_prepare_chunks", "_run_chunks", "_norm_and_gate"}
QWEN4_KERNELS = {"_add_norm_streams", "_mix_streams", "_silu", "_sigmoid_gate", "_embed_ngrams"}
QWEN4_KERNELS |= {"_rotate_and_cache_index", "_score_groups", "_choose_groups"}
COMMON, RARE = list(SHAPES)[:3], list(SHAPES)[3:]


def serve(names, dtype, format=None):
    for name in names:
        compiler.serve(dtype, name, format=format)


def serve_common_shapes(dtype):
    serve(COMMON, dtype)


def serve_rare_shapes(dtype):
    serve(RARE, dtype)


def serve_quantized(dtype):
    serve(COMMON[:1], dtype, FORMATS["Q4_0"])


def serve_with_int8_cache(dtype):
    for name in COMMON[:2] if dtype == torch.float16 else ["GLM-4.7-Flash"]:
        compiler.serve(dtype, name, kv_dtype=torch.int8)


def serve_recent(dtype):
    """Between them, these launch every kernel in each of its modes."""
    is_least = dtype == torch.float16
    if is_least or IS_SWEEP:  # Their heads are the largest.
        compiler.serve(dtype, "Gemma-4-26B-A4B")
        compiler.serve(dtype, "GLM-4.7-Flash")
    if not is_least or IS_SWEEP:
        compiler.serve(dtype, "gpt-oss-20b", format=FORMATS["MXFP4"])
        compiler.serve(dtype, "GLM-4.5-Air", format=FORMATS["Q5_K"], num_ranks=4)
    if is_least:  # It has the most kernels, so it takes only one card.
        compiler.serve(dtype, "Qwen4-35B-A3B", num_ranks=3)


def test_recent_models_fit_the_least_card_and_the_greatest():
    """`python -m conformance.kernels` has more of them, on every card and rank count."""
    kernels = compiler.check_compiles(serve_recent, [LEAST, GREATEST])
    names = KERNELS | EXPERT_KERNELS | LATENT_KERNELS | HYBRID_KERNELS | QWEN4_KERNELS
    assert {kernel["name"] for kernel in kernels} > names
    matmuls = ("_grouped_matmul", "_attend", "_run_chunks", "_score_groups")
    assert all(kernel["uses_tensor_cores"] for kernel in kernels if kernel["name"] in matmuls)


def test_common_shapes_fit():
    targets = EVERY_TARGET if IS_SWEEP else [LEAST, GREATEST]
    kernels = compiler.check_compiles(serve_common_shapes, targets)
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert all(k["uses_tensor_cores"] for k in kernels if k["name"] == "_attend")


def test_rarer_shapes_fit():
    compiler.check_compiles(serve_rare_shapes, [LEAST, GREATEST] if IS_SWEEP else [LEAST])


def test_a_quantized_model_too_compiles_nothing_after_start_up():
    kernels = compiler.check_compiles(serve_quantized, [GREATEST])
    assert {kernel["name"] for kernel in kernels} > KERNELS


def test_an_int8_cache_fits_and_keeps_attention_on_the_tensor_cores():
    kernels = compiler.check_compiles(serve_with_int8_cache, [LEAST, GREATEST])
    assert "_transform_latents" in {kernel["name"] for kernel in kernels}
    assert all(k["uses_tensor_cores"] for k in kernels if k["name"] == "_attend")


def test_float32_is_not_rounded_for_the_tensor_cores():
    targets = [(card, "float32") for card in ((86, 90) if IS_SWEEP else (86,))]
    kernels = compiler.check_compiles(serve_common_shapes, targets)
    assert not any(kernel["uses_tensor_cores"] for kernel in kernels)
