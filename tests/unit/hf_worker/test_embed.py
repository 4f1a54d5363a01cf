"""Embeddings against sentence-transformers, and scores against transformers."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from llama_serve.config import snapshot
from llama_serve.errors import FatalError
from llama_serve.hf_worker.embed import choose_batch
from llama_serve.hf_worker.pooling import MODES
from llama_serve.ipc.messages import Job
from tests.support import hf_models
from tests.support.hf_models import TEXTS, InProcessWorker, edit


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return hf_models.write(folder, "AutoModel", "bert", "bert", max_position_embeddings=48)


def save(base, folder, *layers, **options):
    layers = [modules.Transformer(str(base)), *layers]
    SentenceTransformer(modules=layers, device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    return folder


@pytest.fixture(scope="module")
def saved(bert, tmp_path_factory):
    torch.manual_seed(0)
    norm = modules.LayerNorm(12)
    torch.nn.init.normal_(norm.norm.weight)
    torch.nn.init.normal_(norm.norm.bias)
    layers = [
        modules.Pooling(16, "mean"),
        modules.Dense(16, 12, use_residual=True),
        modules.Dropout(0.5),
        norm,
        modules.Dense(12, 8, bias=False, activation_function=torch.nn.GELU()),
        modules.Normalize(),
    ]
    return save(bert, tmp_path_factory.mktemp("saved"), *layers)


def assert_matches(folder, prompt_name=None, **settings):
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, prompt_name=prompt_name)
    found = InProcessWorker(folder, **settings).embed(TEXTS, prompt_name)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("includes_prompt", [True, False])
def test_every_pooling_mode_after_a_prompt(bert, tmp_path, includes_prompt):
    pooling = modules.Pooling(16, list(MODES)[::-1], include_prompt=includes_prompt)
    prompts = {"query": "search for this: ", "passage": "text: "}
    folder = save(bert, tmp_path, pooling, prompts=prompts, default_prompt_name="passage")
    assert_matches(folder, None if includes_prompt else "query")


def test_the_modules_after_pooling(saved):
    assert_matches(saved)


def test_the_files_of_older_releases(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "model")
    entries = json.loads((folder / "modules.json").read_text())[:2]
    for entry in entries:
        entry["type"] = "sentence_transformers.models." + entry["type"].rpartition(".")[2]
    (folder / "modules.json").write_text(json.dumps(entries))
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": 16, "pooling_mode_max_tokens": False, **switches})
    )
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length":9,"do_lower_case":true}')
    edit(folder / "tokenizer_config.json", do_lower_case=False)
    assert_matches(folder, max_seq_len=4096)


@pytest.mark.parametrize(
    ("auto_class", "family", "style", "options", "role"),
    [
        ("AutoModelForMaskedLM", "bert", "bert", {}, None),
        ("AutoModelForSeq2SeqLM", "t5", "t5", hf_models.T5_SHAPE, "embedding"),
        ("AutoModelForCausalLM", "qwen3", "gpt2", {"num_key_value_heads": 1}, "embedding"),
    ],
)
def test_a_model_with_no_modules(tmp_path, auto_class, family, style, options, role):
    assert_matches(hf_models.write(tmp_path, auto_class, family, style, **options), role=role)


def test_robertas_context_leaves_out_the_positions_before_its_first(tmp_path):
    worker = InProcessWorker(
        hf_models.write(tmp_path, "AutoModel", "roberta", "bert", max_position_embeddings=20)
    )
    assert worker.limits.max_seq_len == 18
    assert worker.embed(TEXTS).shape == (len(TEXTS), 16)


@pytest.mark.parametrize(
    ("family", "style", "options"),
    [
        ("bert", "bert", {"num_labels": 1}),
        ("bert", "bert", {"num_labels": 2}),
        ("distilbert", "bert", {"num_labels": 1}),
        ("llama", "gpt2", {"num_labels": 1, "pad_token_id": 50_256}),
    ],
)
def test_scores_of_pairs_that_are_cut_to_fit(tmp_path, family, style, options):
    head = "AutoModelForSequenceClassification"
    folder = hf_models.write(tmp_path, head, family, style, max_position_embeddings=24, **options)
    worker, model = InProcessWorker(folder), getattr(transformers, head).from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for query in TEXTS[0], TEXTS[1], TEXTS[-1]:
        pairs = (tokenizer(query, t, truncation=True, max_length=24) for t in TEXTS)
        inputs = ({key: torch.tensor([ids]) for key, ids in pair.items()} for pair in pairs)
        logits = torch.cat([model(**each).logits for each in inputs]).detach()
        expected = logits[:, 0] if logits.shape[1] == 1 else logits.softmax(dim=1)[:, 1].logit()
        np.testing.assert_allclose(worker.score(query, TEXTS), expected, atol=1e-3)


def test_a_cross_encoder_that_pools(bert, tmp_path):
    head = modules.Dense(16, 1, activation_function=None, module_output_name="scores")
    layers = [modules.Transformer(str(bert)), modules.Pooling(16, "cls"), head]
    model = CrossEncoder(modules=layers, device="cpu", activation_fn=torch.nn.Identity())
    model.save(str(tmp_path), create_model_card=False)
    expected = model.predict([("a fox", text) for text in TEXTS])
    np.testing.assert_allclose(InProcessWorker(tmp_path).score("a fox", TEXTS), expected, atol=1e-4)


def test_a_batch_has_the_oldest_job_little_padding_and_a_bound():
    jobs = [Job(i, [5] * length, 0) for i, length in enumerate([100, 3, 110, 400, 95, 105, 98])]
    assert [job.id for job in choose_batch(jobs, 450, 64)] == [0, 2, 4, 5]
    assert [job.id for job in choose_batch(jobs, 450, 2)] == [0, 2]
    assert [job.id for job in choose_batch(jobs[3:], 256, 64)] == [3]


def test_a_job_that_fails_does_not_take_its_batch_along(bert):
    worker = InProcessWorker(bert)
    (alone,) = worker.run([Job(0, [5, 6], 0)])
    worker.runner.add(Job(9, [5], 0))
    worker.runner.remove(9)
    good, bad = worker.run([Job(0, [5, 6], 0), Job(1, [5, 10**6], 0)])
    assert (good.finish, good.vector) == ("stop", alone.vector)
    assert (bad.finish, bad.error) == ("error", "the model failed: index out of range in self")


def test_the_dtype_and_context_that_are_asked_for(bert):
    worker = InProcessWorker(bert, dtype="bfloat16", max_seq_len=16)
    assert (worker.limits.dtype, worker.limits.max_seq_len) == ("bfloat16", 16)
    np.testing.assert_allclose(worker.embed(["a"]), InProcessWorker(bert).embed(["a"]), atol=0.2)


def test_a_tokenizer_from_elsewhere(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "model")
    elsewhere = (folder / "tokenizer.json").rename(tmp_path / "other.json")
    expected = InProcessWorker(saved).embed(TEXTS)
    for path in (str(elsewhere), snapshot.share(elsewhere.read_bytes())):
        found = InProcessWorker(folder, tokenizer_path=path).embed(TEXTS)
        np.testing.assert_array_equal(found, expected)


def plant_pickle(name):
    def plant(folder):
        class MakesAFolder:
            def __reduce__(self):
                return os.mkdir, (str(folder / "ran"),)

        (folder / name / "model.safetensors").unlink()
        torch.save({"weight": MakesAFolder()}, folder / name / "pytorch_model.bin")

    return plant


def plant_python(folder):
    (folder / "own.py").write_text(f"import os; os.mkdir({str(folder / 'ran')!r})")
    edit(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})


def change(name, **values):
    return lambda folder: edit(folder / name, **values)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (plant_pickle("."), "pickled code"),
        (plant_pickle("2_Dense"), "pickled code"),
        (plant_python, "own code is never run"),
        (change("config.json", num_hidden_layers=3), "layer.2.* is missing"),
        (change("config.json", intermediate_size=25), "another shape"),
        (change("2_Dense/config.json", activation_function="os.abort"), "none of torch's"),
        (change("sentence_bert_config.json", modality_config={"message": {}}), "chat template"),
        (change("1_Pooling/config.json", pooling_mode="median"), "unknown pooling_mode"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer.json"),
        (lambda folder: (folder / "model.safetensors").write_text("x"), "cannot load"),
    ],
)
def test_a_bad_folder_gets_one_line(saved, tmp_path, damage, message):
    damage(folder := shutil.copytree(saved, tmp_path / "model"))
    with pytest.raises(FatalError, match=message) as error:
        InProcessWorker(folder)
    assert "\n" not in str(error.value)
    assert not (folder / "ran").exists()


def test_a_gpu_that_is_not_there(bert):
    with pytest.raises(FatalError, match="--device is cuda:64, but torch sees"):
        InProcessWorker(bert, device="cuda:64")
