"""A draft model that cannot be used is one line: an error, or for -md a warning."""

import re
import shutil
from unittest.mock import Mock

import pytest
import torch

from llama_serve import plan
from llama_serve.command_line import parse_flags
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.draft import find_draft, peek_draft, read_draft
from llama_serve.engine.startup.forecast import Machine, forecast
from llama_serve.errors import FatalError
from llama_serve.models.registry import open_model
from llama_serve.plan.headers import make_candidate, open_headers
from llama_serve.text.load import read_model_text
from tests.support import drive, gguf_vocabularies, hf_models
from tests.support.adapters import Trainee


@torch.inference_mode()
def load(target, *flags):
    settings = parse_flags(["--backend", "reference", *map(str, flags)])
    source = find_draft(settings, read_model_text(target).tokenizer)
    ops = drive.make_backend("reference")
    return source and read_draft(settings, source, open_model(target), ops, memory.NO_NEIGHBOURS)


@pytest.mark.parametrize(
    ("name", "spare_bytes", "reason"),
    [
        ("missing.gguf", 2**30, "missing.gguf is missing; name a smaller model"),
        ("~nobody-here/draft", 2**30, "home directory"),
        ("smollm", 2**30, "another vocabulary, .* the same tokenizer"),
        ("qwen3_5_text", 2**30, "recurrent layers .* only attention layers"),
        ("llama2", 2**18, "GiB short; name a smaller or quantized draft model"),
    ],
)
def test_an_unusable_draft_model(families, smollm, monkeypatch, caplog, name, spare_bytes, reason):
    monkeypatch.setattr(memory, "available_memory_bytes", lambda *_: spare_bytes)
    place = smollm if name == "smollm" else name if set(name) & {".", "~"} else families[name]
    with pytest.raises(FatalError, match=f"^--draft_model {place}: .*{reason}.*$") as error:
        load(families["llama2"], "--draft_model", place)
    assert load(families["llama2"], "-md", place) is None
    assert f"ignoring the draft model {str(error.value).partition(' ')[2]}" in caplog.text


def test_a_model_of_no_family_is_told_what_would_work(tiny, smollm, tmp_path):
    hf_models.write(tmp_path, "AutoModelForCausalLM", "gpt2", "gpt2")
    with pytest.raises(FatalError, match=r": no tokenizer[^;]*; name a smaller model"):
        load(tiny, "--draft_model", tmp_path)
    shutil.copy(smollm / "tokenizer.json", tmp_path)
    with pytest.raises(FatalError, match=r"another vocabulary, .* the same tokenizer"):
        load(tiny, "--draft_model", tmp_path)
    with pytest.raises(FatalError, match=r"not run on the ranks; .* the same tokenizer"):
        plan.main(["--model", str(tiny), "--draft_model", str(tmp_path)])


def test_the_targets_tokenizer_flag_is_not_offered_for_a_gguf_drafts_tokenizer(tiny, tmp_path):
    vocabulary = gguf_vocabularies.byte_level("unheard-of", [], None)
    path = gguf_vocabularies.write(tmp_path / "draft.gguf", vocabulary)
    with pytest.raises(FatalError, match=r"cannot use the tokenizer.*--tokenizer_path"):
        read_model_text(path)
    with pytest.raises(FatalError, match=r"cannot use the tokenizer.*the same family$") as error:
        load(tiny, "--draft_model", path)
    assert "--tokenizer_path" not in str(error.value)


def test_the_plan_refuses_another_vocabulary_in_a_starts_words(tiny, smollm, capsys):
    with pytest.raises(FatalError) as refusal:
        load(tiny, "--draft_model", smollm)
    flags = ["--backend", "reference", "--model", str(tiny)]
    with pytest.raises(FatalError, match=re.escape(str(refusal.value))):
        plan.main([*flags, "--draft_model", str(smollm)])
    assert plan.main([*flags, "-md", str(smollm)]) == 0
    assert "its draft model" not in capsys.readouterr().out


def write_adapter(folder, base):
    tuning = Trainee(base)
    tuning.add_lora("q_proj")
    tuning.save(folder, base_model_name_or_path=str(base))
    return folder


def test_an_adapter_cannot_draft_in_a_start_or_in_a_plan(tiny, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", tiny)
    with pytest.raises(FatalError, match="a LoRA adapter; name its base"):
        load(tiny, "--draft_model", adapter)
    with pytest.raises(FatalError, match="a LoRA adapter; name its base"):
        plan.main(["--model", str(tiny), "--draft_model", str(adapter)])


def test_the_plan_compares_the_vocabulary_that_an_adapter_brings(tiny, smollm, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", tiny)
    flags = ["--backend", "reference", "--model", str(adapter), "--draft_model", str(tiny)]
    assert plan.main(flags) == 0
    shutil.copy(smollm / "tokenizer.json", adapter)
    with pytest.raises(FatalError, match="another vocabulary"):
        plan.main(flags)


def test_an_estimate_leaves_out_a_recurrent_draft_model(families):
    assert peek_draft(parse_flags(["-md", str(families["llama2"])]))
    assert peek_draft(parse_flags(["-md", str(families["qwen3_5_text"])])) is None


def test_its_cache_takes_one_context_at_most_and_a_share_of_the_memory(tiny, monkeypatch):
    assert load(tiny, "-md", tiny, "--max_seq_len", 100).num_blocks == 7
    monkeypatch.setattr("llama_serve.engine.startup.draft.LEAST_TOKENS", 16)
    monkeypatch.setattr(memory, "available_memory_bytes", lambda *_: 2**22)
    draft = load(tiny, "-md", tiny)
    assert 0 < draft.num_blocks * sum(draft.model.cache.block_bytes()) <= 2**22 / 8


def test_the_plan_counts_it_as_a_start_does(tiny):
    draft = load(tiny, "-md", tiny, "-c", 100)
    settings = parse_flags(
        ["--backend", "reference", "-m", str(tiny), "-md", str(tiny), "-c", "100"]
    )
    (sized,) = forecast([make_candidate(settings, open_headers(settings, 1))], Machine(1, 2**30))
    size = memory.spell_size(sized.parts[0].weights + draft.cache_bytes)
    assert sized.notes == (
        f"its draft model takes {size} more on rank 0, with a KV cache of {16 * draft.num_blocks} "
        "tokens",
    )


def test_a_gateway_refuses_only_the_strict_flag():
    gateway = ["--upstreams", "http://127.0.0.1:1"]
    assert parse_flags([*gateway, "-md", "d.gguf"]).upstreams
    with pytest.raises(FatalError, match="--draft_model has no effect beside --upstreams"):
        parse_flags([*gateway, "--draft_model", "d.gguf"])


def test_it_leaves_the_target_the_context_that_the_flags_ask_for(tiny, monkeypatch):
    """On a host, the target's cache may take only half of what is free."""
    monkeypatch.setattr("llama_serve.engine.startup.draft.LEAST_TOKENS", 16)
    context_bytes = 2**12 * sum(load(tiny, "-md", tiny).model.cache.block_bytes())
    for factor, fits in ((1.9, False), (2.5, True)):
        monkeypatch.setattr(memory, "available_memory_bytes", lambda f=factor: f * context_bytes)
        assert bool(load(tiny, "-md", tiny, "--max_seq_len", 2**16)) == fits


@torch.inference_mode()
def test_one_that_fails_to_warm_up_is_dropped(tiny, monkeypatch, caplog):
    draft = load(tiny, "-md", tiny, "-c", 100)
    monkeypatch.setattr(draft.model.ops, "capture", Mock(side_effect=ValueError("a bad kernel")))
    assert draft.warm_up() is None
    assert caplog.messages == [f"WARNING: ignoring the draft model {tiny}: a bad kernel"]
