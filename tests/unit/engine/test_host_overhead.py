"""What `llama-serve plan` counts on CPUs besides weights and caches."""

import re
from unittest import mock

import pytest
import torch

from llama_serve import plan
from llama_serve.backends.cpu.replay import Program
from llama_serve.engine.startup.host_overhead import estimate_step_bytes
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ModelSource
from llama_serve.models import llama
from tests.support import drive


def test_similar_widths_share_a_buffer_once_it_is_dropped():
    program = Program(None, max_rows=3)
    held, address = program.buffer(704), program.buffer(640).data_ptr()
    again = program.buffer(704)
    assert again.shape == (3, 704)
    assert again.data_ptr() == address != held.data_ptr()


@torch.inference_mode()
def test_the_estimate_is_what_a_recorded_step_can_write():
    sizes = {"hidden_size": 96, "intermediate_size": 320, "num_attention_heads": 6}
    config = llama.Config(**sizes, num_key_value_heads=3, num_hidden_layers=3, vocab_size=999)
    source = ModelSource.random(llama.FAMILY, config, torch.float32)
    model, lent, lend = Decoder(source, drive.make_backend("cpu")), {}, Program.buffer

    def record(program, width):
        buffer = lend(program, width)
        lent[buffer.data_ptr()] = max(buffer.nbytes, lent.get(buffer.data_ptr(), 0))
        return buffer

    model.cache.allocate(1)
    with mock.patch.object(Program, "buffer", record):
        model.ops.capture(model.forward, 10)
    widest_input = 10 * 320 * 4  # which a kernel copies
    estimate = estimate_step_bytes(source, model.manifest, 10)
    assert estimate == pytest.approx(sum(lent.values()) + widest_input, rel=0.02), lent


def test_rank_0s_row_has_the_tokenizer(smollm, capsys):
    assert plan.main(f"-m {smollm} --ranks 3 --backend reference -c 64 -np 1".split()) == 0
    printed = capsys.readouterr().out
    first, second, _ = (
        [*map(float, re.findall(r"([\d.]+) MiB", row))] for row in printed.splitlines()[2:5]
    )
    assert first[-1] == pytest.approx(sum(first[:-1]), abs=0.2)
    assert first[2] > second[2] + (smollm / "tokenizer.json").stat().st_size / 2**20
