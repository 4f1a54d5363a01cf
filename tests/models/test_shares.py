"""Ranks with unequal shares compute what one rank does, on every kind of layer."""

import pytest
import torch

from tests.models.on_shares import generate
from tests.support import forks, models, tiny_gguf
from tests.support.adapters import Trainee

pytestmark = pytest.mark.slow

SHARES = (2, 9, 4)
# The tiny hybrids have too few key heads for three ranks to differ.
MORE_KEY_HEADS = {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
FOLDERS = {
    "dense": ("llama2", {}),
    "copied KV heads and biases": ("code-llama", {}),
    "experts": ("gpt_oss", {}),
    "latent attention": ("glm4_moe_lite", {}),
    "gated delta": ("qwen3_next", MORE_KEY_HEADS),
    "indexer and n-gram table": ("qwen4_moe_text", MORE_KEY_HEADS),
    "per-layer embeddings and shared KV": ("gemma4_text-e2b", {}),
}
NAMES = [*FOLDERS, "K-quants", "quantized gated delta", "merged LoRA", "LoRA beside K-quants"]
CASES = [(name, "cpu") for name in NAMES] + [("K-quants", "reference")]


def write_models(root):
    """Return each model's path and adapters."""
    paths = {
        name: models.write_tiny(variant, root / name, **changes)
        for name, (variant, changes) in FOLDERS.items()
    }
    paths["K-quants"] = file = tiny_gguf.write_tiny("llama2", root / "llama")
    hybrid = "qwen3_5_moe_text"
    paths["quantized gated delta"] = tiny_gguf.write(
        hybrid, models.VARIANTS[hybrid].gguf, root / hybrid, changes=tiny_gguf.WIDE | MORE_KEY_HEADS
    )
    written = {name: (path, []) for name, path in paths.items()}
    for name, base, dense in [
        ("merged LoRA", paths["dense"], paths["dense"]),
        ("LoRA beside K-quants", file, file.with_name("dense")),
    ]:
        adapter = Trainee(dense).add_lora(("_proj", "embed_tokens", "lm_head")).save(root / name)
        written[name] = base, [(adapter, 1)]
    return written


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    written = write_models(tmp_path_factory.mktemp("shares"))
    return generate(written, CASES), forks.on_ranks(len(SHARES), generate, written, CASES, SHARES)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_unequal_shares_give_one_ranks_tokens(results, case):
    (expected, _), (replies, held) = (each[case] for each in results)
    assert held[0] < held[2] < held[1]
    assert len(expected) == 2
    for (_, tokens, logits), (_, true_tokens, true_logits) in zip(replies, expected, strict=True):
        assert tokens == true_tokens
        torch.testing.assert_close(logits, true_logits, atol=3e-4, rtol=0)
