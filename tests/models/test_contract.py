"""The contract that every family keeps: it computes what transformers does.

The cases come from the registry, so a new family adds no test code. To run one variant's:
`pytest -n 0 tests/models/test_contract.py -k NAME`.
"""

import os
from collections import defaultdict
from functools import cache

import gguf
import msgspec
import pytest
import torch
import transformers

from llama_serve.backends import compare
from llama_serve.layers.manifest import dry_run
from llama_serve.layers.source import ONE_RANK
from llama_serve.models.registry import FAMILIES, find_family, open_model
from tests.models.on_ranks import NUM_TOKENS, PROMPTS, SITUATIONS, TEXT, Task, run_tasks
from tests.support import forks, models, tiny_gguf
from tests.support.drive import BACKENDS

NAMES = [*models.VARIANTS, *models.WRAPPED]
FIRST_VARIANTS = [next(iter(family.tiny)) for family in FAMILIES]
SEPARATE = ("whole", "chunked and overlapped", "preempted", "drafted")

# (model, back end, ranks). Layers split in the same way in every family, so only a few models take
# the other rank counts. SmolLM2's three KV heads are dealt out unevenly, and then copied.
CASES = [(name, backend, n) for name in NAMES for backend in BACKENDS for n in (1, 3)]
CASES += [
    (name, backend, n)
    for name in ("code-llama", "llama3.2", "qwen3", "smollm")
    for backend in BACKENDS
    for n in (2, 4)
]
# Triton's interpreter takes seconds for each case. So by default it gets each family that is not
# much like another, the variants that launch other kernels, and a GGUF file for each way of holding
# quantized weights.
RUNS_ALL_ON_CUDA = torch.cuda.is_available() or os.getenv("CONTRACT") == "all"
LIKE_ANOTHER = ("granite", "mixtral", "phi3", "qwen3", "qwen3_5_text", "qwen4_text")
INTERPRETED = [name for name in FIRST_VARIANTS if name not in LIKE_ANOTHER]
INTERPRETED += ["phi4-mini", "gemma4_text-moe", "gemma4_text-e2b"]
INTERPRETED_GGUF = ["llama2", "gpt_oss", "glm4_moe_lite", "qwen4_moe_text"]
CASES += [(name, "cuda", 1) for name in (models.VARIANTS if RUNS_ALL_ON_CUDA else INTERPRETED)]
CASES += [("code-llama", "cuda", 3)]
GGUF_NAMES = [name for name, f in models.VARIANTS.items() if f.gguf and name not in f.not_in_gguf]
GGUF_CASES = [(name, backend, n) for name in GGUF_NAMES for backend in BACKENDS for n in (1, 3)]
GGUF_CASES += [(name, "cuda", 1) for name in (GGUF_NAMES if RUNS_ALL_ON_CUDA else INTERPRETED_GGUF)]


def cases(table):
    def mark(name, backend, num_ranks):
        is_slow = backend == "cuda" or num_ranks > 1
        return [pytest.mark.slow] * is_slow

    params = [pytest.param(*c, id="{}-{}-{}".format(*c), marks=mark(*c)) for c in table]
    return pytest.mark.parametrize(("name", "backend", "num_ranks"), params)


def choose_situations(name, backend, num_ranks):
    """A real model is slow, as are gloo and the interpreter. The scheduler treats all alike."""
    if backend == "cuda" and name == "phi4-mini":
        return ("all at once, reversed",)
    if backend == "cuda":
        return ("all at once", "sliding") if name == "qwen2" else ("all at once",)
    if name == "smollm":
        return ("whole",)
    if backend == "reference" and num_ranks > 1:
        return (SEPARATE[(NAMES.index(name) + num_ranks) % len(SEPARATE)],)
    return SEPARATE


class Bench:
    """Runs the selected cases. Those of one rank count and back end share a start of the ranks."""

    def __init__(self, request, families, root):
        self.request, self.families, self.root = request, families, root
        self.expected, self.gguf, self._run = map(cache, (self._expect, self._write, self._run))
        self.selected = defaultdict(dict)
        for item in request.session.items:
            if item.module is request.module and "bench" in item.fixturenames:
                given = item.callspec.params
                key = given["name"], "gguf" in item.originalname
                self.selected[given["backend"], given["num_ranks"]][key] = None

    def folder(self, name):
        return self.request.getfixturevalue(name) if name == "smollm" else self.families[name]

    def result(self, name, backend, num_ranks, is_gguf=False):
        wanted = (name, is_gguf)
        batch = tuple(self.selected[backend, num_ranks]) if num_ranks > 1 else (wanted,)
        return self._run(batch, backend, num_ranks)[batch.index(wanted)]

    def _expect(self, name):
        return [models.oracle_reply(self.folder(name), prompt, NUM_TOKENS) for prompt in PROMPTS]

    def _write(self, name):
        return tiny_gguf.write(name, models.VARIANTS[name].gguf, self.root / name)

    def _run(self, batch, backend, num_ranks):
        tasks = [self._task(name, is_gguf, backend, num_ranks) for name, is_gguf in batch]
        return forks.on_ranks(num_ranks, run_tasks, tasks) if num_ranks > 1 else run_tasks(tasks)

    def _task(self, name, is_gguf, backend, num_ranks):
        if is_gguf:
            return Task(self.gguf(name), backend, text_dtype=torch.float32)
        situations = choose_situations(name, backend, num_ranks)
        replies = tuple(tokens for tokens, _ in self.expected(name))
        text_dtype = None if backend == "cuda" else torch.bfloat16
        return Task(self.folder(name), backend, situations, replies, text_dtype)


@pytest.fixture(scope="module")
def bench(request, families, tmp_path_factory):
    return Bench(request, families, tmp_path_factory.mktemp("gguf"))


@cases(CASES)
def test_fp32_logits_and_greedy_tokens_are_transformers(bench, name, backend, num_ranks):
    outcomes, _ = bench.result(name, backend, num_ranks)
    assert outcomes
    for situation, outcome in outcomes.items():
        for index, tokens, logits in outcome.replies:
            expected_tokens, expected_logits = bench.expected(name)[index]
            assert tokens == expected_tokens, situation
            torch.testing.assert_close(logits, expected_logits, atol=3e-4, rtol=0)
        # Each situation really came about.
        assert outcome.num_cached_tokens, situation
        if "num_blocks" in SITUATIONS[situation].engine_options:
            assert outcome.num_preemptions, situation
        if SITUATIONS[situation].has_drafts:
            assert 0 < outcome.num_accepted < outcome.num_drafted, situation


@cases([case for case in CASES if case[1] != "cuda"])  # Triton's interpreter has no bf16.
def test_bf16_is_as_close_to_fp32_as_transformers_own(bench, name, backend, num_ranks):
    folder = bench.folder(name)
    exact = models.oracle_logits(folder, tuple(TEXT)).log_softmax(dim=1)
    # On either side, rounding changes a few tokens' experts or sparse keys by chance, which would
    # decide a mean.
    whole = open_model(folder).whole
    chooses = whole.routings or any(spec.indexer for spec in whole.cache_specs)
    average = torch.median if chooses else torch.mean

    def error(logits):
        return average((logits.log_softmax(dim=1) - exact).abs().mean(dim=1)).item()

    _, ours = bench.result(name, backend, num_ranks)
    assert error(ours) <= error(models.oracle_logits(folder, tuple(TEXT), torch.bfloat16))


@cases(GGUF_CASES)
def test_a_gguf_file_gives_the_logits_of_its_weights(bench, name, backend, num_ranks):
    expected = models.oracle_logits(bench.gguf(name).with_name("dense"), tuple(TEXT))
    _, ours = bench.result(name, backend, num_ranks, is_gguf=True)
    torch.testing.assert_close(ours, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("model_type", [t for family in FAMILIES for t in family.model_types])
def test_a_config_that_omits_its_values_gets_transformers_defaults(model_type):
    def describe(values):
        family, values = find_family(values)
        config = msgspec.convert(values, family.config)
        # These have several spellings, or are derived where they are missing.
        even = msgspec.structs.replace(config, head_dim=64)  # GLM's default size is odd.
        manifest = dry_run(family, even, ONE_RANK, range(min(config.num_hidden_layers, 6)))
        layers = [*map(compare.describe, manifest.cache_specs)]
        derived = {"heads": config.heads, "ropes": manifest.ropes, "layers": layers}
        derived["shapes"] = manifest.shapes
        spelt = ("rope_", "head_dim", "num_key_value_heads", "original_max")
        spelt += ("layer_", "per_layer_config", "mlp_layer_types", "ple_embed_dim")
        fields = msgspec.structs.asdict(config)
        if fields.get("use_sliding_window") is False:
            del fields["sliding_window"]
        return {k: v for k, v in fields.items() if not k.startswith(spelt)} | derived

    theirs = transformers.AutoConfig.for_model(model_type).to_dict()
    assert describe({"model_type": model_type}) == describe(theirs)


@pytest.mark.parametrize("family", [f for f in FAMILIES if f.gguf], ids=lambda f: f.model_types[0])
def test_a_gguf_mapping_names_keys_that_llama_cpp_has(family):
    groups = [group for group in vars(gguf.Keys).values() if isinstance(group, type)]
    groups.append(gguf.Keys.Attention.Indexer)
    known = {key for group in groups for key in vars(group).values() if isinstance(key, str)}
    # These are newer than the gguf package. conformance/converter.py checks them.
    newer, newer_keys = ["muse-glimmer", "qwen4exp"], ("hyper_connection.", "ple.")
    assert family.gguf.architecture in [*gguf.MODEL_ARCH_NAMES.values(), *newer]
    for key in [*family.gguf.keys.values(), *family.gguf.requires]:
        assert f"{{arch}}.{key}" in known or key.startswith(newer_keys)
