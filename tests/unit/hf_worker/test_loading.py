"""A loaded model depends neither on its files nor on how their text was saved."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from llama_serve.ipc.messages import Job, Sampling
from tests.support import hf_models
from tests.support.hf_models import GPT2_IDS, T5_SHAPE, InProcessWorker


def write_embedder(folder):
    base = hf_models.write(folder.with_name("base"), "AutoModel", "bert", "bert")
    layers = [modules.Pooling(16, "mean"), modules.Dense(16, 12), modules.LayerNorm(12)]
    model = SentenceTransformer(modules=[modules.Transformer(str(base)), *layers], device="cpu")
    model.save(str(folder), create_model_card=False)


WRITERS = {
    "embedding": write_embedder,
    "rerank": lambda folder: hf_models.write(
        folder, "AutoModelForSequenceClassification", "bert", "bert", num_labels=1
    ),
    "causal": lambda folder: hf_models.write(
        folder, "AutoModelForCausalLM", "gpt2", "gpt2", **GPT2_IDS
    ),
    "seq2seq": lambda folder: hf_models.write(
        folder, "AutoModelForSeq2SeqLM", "t5", "t5", **T5_SHAPE
    ),
}


@pytest.mark.parametrize("is_pickled", [False, True])
@pytest.mark.parametrize("kind", WRITERS)
def test_overwriting_the_weights_after_loading_has_no_effect(tmp_path, kind, is_pickled):
    WRITERS[kind](folder := tmp_path / "model")
    paths = list(folder.rglob("*.safetensors"))
    if is_pickled:
        for path in paths:
            torch.save(safetensors.torch.load_file(path), path.with_name("pytorch_model.bin"))
            path.unlink()
        paths = list(folder.rglob("*.bin"))
    worker = InProcessWorker(folder)

    def answer():
        outputs = worker.run([Job(0, [7, 8, 9], 3, Sampling(temperature=0), num_top_logprobs=1)])
        assert not any(output.error for output in outputs)
        return [(output.tokens, output.logprobs, output.vector) for output in outputs]

    before = answer()
    for path in paths:
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert answer() == before
    # Reading a mapped file that has been truncated raises SIGBUS, which would end the test run.
    assert not any(str(path) in Path("/proc/self/maps").read_text() for path in paths)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", WRITERS)
def test_text_files_saved_on_windows_give_the_same_model(tmp_path, kind, encoding):
    WRITERS[kind](folder := tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")

    def load():
        worker = InProcessWorker(folder)
        outputs = worker.run([Job(0, [7, 8, 9], 3, Sampling(temperature=0))])
        return worker.vocabulary, [(output.tokens, output.vector) for output in outputs]

    before = load()
    for path in folder.rglob("*"):
        if path.suffix in (".json", ".jinja", ".txt"):
            path.write_bytes(path.read_bytes().decode().encode(encoding))
    assert load() == before


def test_tied_weights_are_held_once(tmp_path):
    model = InProcessWorker(WRITERS["causal"](tmp_path)).runner._traits.model
    assert model.lm_head.weight.data_ptr() == model.get_input_embeddings().weight.data_ptr()
