"""What the back end launches at real models' shapes compiles for every card, and only once."""

from llama_serve.engine.runner import Runner
from llama_serve.parallel.step import Step
from llama_serve.quant.format import FORMATS
from tests.kernels.cuda import compiler
from tests.kernels.cuda.shapes import MIXTURES, SHAPES, hollow_model

KERNELS = {"_add_norm", "_rotate_and_cache", "_attend", "_merge", "_act_and_mul"}
EXPERT_KERNELS = {"_route", "_sort", "_grouped_matmul", "_add_results"}
COMMON, RARE = list(SHAPES)[:3], list(SHAPES)[3:]


def serve(names, dtype, format=None):
    for name in names:
        runner = Runner(hollow_model(name, dtype, format=format), num_blocks=64, max_tokens=1024)
        compiled_at_start = set(compiler.variants)
        # Triton tells apart 1, multiples of 16 and other integers, and pointers by alignment.
        for lengths in ([1], [1] * 3, [1] * 16, [49], [160], [1, 7, 600]):
            tables = [range(length // 16 + 1) for length in lengths]
            runner.execute(Step.of([[0] * n for n in lengths], [0] * len(lengths), tables, [0]))
        assert set(compiler.variants) == compiled_at_start, f"a step of {name} had to compile"


def serve_common_shapes(dtype):
    serve(COMMON, dtype)


def serve_rare_shapes(dtype):
    serve(RARE, dtype)


def serve_quantized(dtype):
    serve(COMMON[:1], dtype, FORMATS["Q4_0"])


def serve_mixtures(dtype):
    qwen, glm = MIXTURES
    serve([qwen], dtype)
    serve([glm], dtype, FORMATS["Q5_K"])


def test_mixtures_of_experts_fit_the_least_card_and_the_greatest():
    kernels = compiler.check_compiles(serve_mixtures, [(86, "float16"), (90, "bfloat16")])
    assert {kernel["name"] for kernel in kernels} > EXPERT_KERNELS
    assert all(k["uses_tensor_cores"] for k in kernels if k["name"] == "_grouped_matmul")


def test_every_kernel_fits_every_card():
    kernels = compiler.check_compiles(serve_common_shapes)
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert all(k["uses_tensor_cores"] for k in kernels if k["name"] == "_attend")


def test_rarer_shapes_fit_the_least_card_and_the_greatest():
    compiler.check_compiles(serve_rare_shapes, [(86, "float16"), (90, "bfloat16")])


def test_a_quantized_model_too_compiles_nothing_after_start_up():
    kernels = compiler.check_compiles(serve_quantized, [(90, "bfloat16")])
    assert {kernel["name"] for kernel in kernels} > KERNELS


def test_float32_is_not_rounded_for_the_tensor_cores():
    kernels = compiler.check_compiles(serve_common_shapes, [(86, "float32"), (90, "float32")])
    assert not any(kernel["uses_tensor_cores"] for kernel in kernels)
