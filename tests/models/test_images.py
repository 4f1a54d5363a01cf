"""Prompts with images give transformers' logprobs and greedy tokens, in every vision family."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from llama_serve.backends.compare import add_images
from llama_serve.engine import scheduler
from llama_serve.engine.images import with_images
from llama_serve.engine.runner import Runner
from llama_serve.ipc.messages import Job, PromptImage, Rows
from llama_serve.layers.adapt import adapt
from llama_serve.layers.decoder import Decoder
from llama_serve.models.registry import open_model
from llama_serve.parallel.step import Step
from tests.models.on_subsets import serve_images_on_ranks
from tests.models.test_contract import RUNS_ALL_ON_CUDA
from tests.models.with_images import (
    ONE_IMAGE,
    SITUATIONS,
    Prompt,
    serve,
    serve_on_ranks,
)
from tests.support import drive, forks, tiny_gguf
from tests.support import vision_models as vision
from tests.support.adapters import Trainee
from tests.support.shapes import VARIANTS

NUM_TOKENS = 6
# One model for each way of taking images.
MECHANISMS = ["idefics3", "qwen4_moe", "gemma3", "gemma4", "gemma4-e2b-both-ways"]


class Oracle:
    """Each model's prompts, in the order of with_images.EVERY_PROMPT, and their true logprobs."""

    def __init__(self, root):
        self.folders, self.cases = vision.VisionFolders(root), cache(self._list_cases)

    def prompts(self, name):
        return [prompt for prompt, _ in self.cases(name)]

    def check(self, name, results):
        for index, outputs in results:
            prompt, expected = self.cases(name)[index]
            assert [token for output in outputs for token in output.tokens] == prompt.reply
            entries = [entry for output in outputs for entry in output.logprobs]
            for entry, row in zip(entries, expected, strict=True):
                ids, logprobs = zip(*entry.top, strict=True)
                assert logprobs == pytest.approx(row[[*ids]].tolist(), abs=3e-4)

    def _list_cases(self, name):
        mark = vision.VISION_MODELS[name].kind.image
        first, other, tall = (
            vision.make_image(0),
            vision.make_image(1),
            vision.make_image(2, 24, 48),
        )
        one = self._ask(name, f"Look here, now: {mark}", [first])
        two = self._ask(name, f"Look here, now: {mark} and then at {mark} again.", [first, tall])
        # With ONE_IMAGE, it fits the cache that TWO_IMAGES needs only until the replies grow.
        lengths = [len(prompt.job.prompt) for prompt, _ in (one, two)]
        num_blocks = -(-(lengths[1] + NUM_TOKENS) // 16) + lengths[0] // -16
        ids = torch.arange(100, 100 + 16 * num_blocks - 1)[None]
        text = self._answer(name, {"input_ids": ids}, Job(0, ids[0].tolist(), 0), {})
        return [two, one, self._ask(name, f"Look here, now: {mark}", [other]), text]

    def _ask(self, name, text, images):
        folder, kind = self.folders[name], vision.VISION_MODELS[name].kind
        inputs, config = (
            vision.oracle_inputs(folder, text, images),
            vision.oracle_model(folder).config,
        )
        ids, rows = inputs["input_ids"][0].clone(), vision.oracle_rows(folder, inputs).numpy()
        is_row = (ids == config.image_token_id).numpy()
        spans = np.flatnonzero(np.diff(is_row, prepend=False, append=False)).reshape(-1, 2).tolist()
        if kind in (vision.GEMMA3, vision.GEMMA4):
            ids[is_row] = config.text_config.pad_token_id
        held, kept = [], {}
        for index, image in enumerate(images):
            alone = vision.oracle_inputs(folder, kind.image, [image])["input_ids"]
            own, rows = np.split(rows, [int((alone == config.image_token_id).sum())])
            count = len(own) // (spans[0][1] - spans[0][0])
            grids = inputs.get("image_grid_thw")
            grid = None if grids is None else tuple((grids[index, 1:] // 2).tolist())
            digest = image.tobytes()[:32]
            held.append(PromptImage(digest, [*map(tuple, spans[:count])], grid))
            kept[digest], spans = Rows(own.tobytes(), "float32"), spans[count:]
        return self._answer(name, inputs, Job(0, ids.tolist(), 0, images=held), kept)

    def _answer(self, name, inputs, job, rows):
        options = {"max_new_tokens": NUM_TOKENS, "do_sample": False, "eos_token_id": None}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        result = vision.oracle_model(self.folders[name]).generate(**inputs, **options)
        job = Job(0, job.prompt, NUM_TOKENS, drive.GREEDY, num_top_logprobs=20, images=job.images)
        prompt = Prompt(job, rows, result.sequences[0, -NUM_TOKENS:].tolist())
        return prompt, torch.cat(result.logits).log_softmax(dim=1)


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("vision"))


@torch.inference_mode()
def run(oracle, name, backend, situation):
    model = drive.load(oracle.folders[name], backend)
    results, num_preemptions = serve(model, SITUATIONS[situation], oracle.prompts(name))
    oracle.check(name, results)
    return [outputs for _, outputs in results], num_preemptions


@pytest.mark.parametrize("backend", drive.BACKENDS)
@pytest.mark.parametrize("name", vision.VISION_MODELS)
def test_a_hit_may_end_inside_an_image_but_never_in_another_image(oracle, name, backend):
    jobs, _ = run(oracle, name, backend, "whole, then cached")
    _, other, _, again, *_ = (outputs[0].num_cached_tokens for outputs in jobs)
    spans = oracle.prompts(name)[ONE_IMAGE].job.images[0].spans
    assert other <= spans[0][0] < again < spans[-1][1]


@pytest.mark.parametrize("backend", drive.BACKENDS)
@pytest.mark.parametrize("name", MECHANISMS)
def test_chunks_preemption_and_drafts_change_nothing(oracle, name, backend):
    run(oracle, name, backend, "chunked")
    _, num_preemptions = run(oracle, name, backend, "preempted")
    assert num_preemptions
    jobs, _ = run(oracle, name, backend, "drafted")
    outputs = jobs[ONE_IMAGE]
    assert 0 < sum(o.num_accepted for o in outputs) < sum(o.num_drafted for o in outputs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # A graph's padding rows may overflow.
@pytest.mark.parametrize("name", MECHANISMS if RUNS_ALL_ON_CUDA else ["qwen3_5"])
@torch.inference_mode()
def test_the_triton_kernels_and_graphs_agree(oracle, name):
    model = drive.load(oracle.folders[name], "cuda")
    model.ops.buckets = [4]
    situation = SITUATIONS["all at once" if RUNS_ALL_ON_CUDA else "alone"]
    oracle.check(name, serve(model, situation, oracle.prompts(name))[0])


@pytest.mark.slow
@pytest.mark.parametrize(("num_ranks", "num_stages"), [(3, 1), (4, 2)])
def test_ranks_and_stages_agree(oracle, num_ranks, num_stages):
    names = [name for name in MECHANISMS if num_stages == 1 or "e2b" not in name]
    cases = [(name, backend) for name in names for backend in drive.BACKENDS]
    tasks = [(oracle.folders[name], backend, oracle.prompts(name)) for name, backend in cases]
    served = forks.on_ranks(num_ranks, serve_on_ranks, num_stages, tasks)
    for (name, _), (results, _) in zip(cases, served, strict=True):
        oracle.check(name, results)


@pytest.mark.slow
def test_a_model_without_rank_0_gets_its_images_rows(oracle):
    cases = [("qwen4_moe", "cpu", (1, 2)), ("gemma3", "reference", (2,))]
    tasks = [(oracle.folders[name], *place, oracle.prompts(name)) for name, *place in cases]
    served = forks.on_ranks(3, serve_images_on_ranks, tasks)
    for (name, *_), (results, _) in zip(cases, served, strict=True):
        oracle.check(name, results)


@pytest.mark.parametrize(
    ("name", "field"),
    [("qwen3_5", "rope_shifts"), ("gemma3", "lookaheads"), ("gemma4", "lookaheads")],
)
def test_the_comparison_notices_a_missing_mechanism(oracle, name, field, monkeypatch):
    def forgetful(step, sequences):
        return replace(with_images(step, sequences), **{field: getattr(step, field)})

    monkeypatch.setattr(scheduler, "with_images", forgetful)
    with pytest.raises(AssertionError):
        run(oracle, name, "cpu", "drafted")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gemma4_text", [True, True, False]), ("gemma4_text-e2b", [False, False])],
)
def test_a_gguf_file_implies_which_layers_are_bidirectional(tmp_path, name, expected):
    specs = open_model(tiny_gguf.write(name, VARIANTS[name].gguf, tmp_path)).whole.cache_specs
    assert [spec.bidirectional_images for spec in specs if spec.writes_cache] == expected


def test_a_gguf_file_states_the_sections_of_its_rope(tmp_path):
    def edit(writer):
        writer.add_rope_dimension_sections([3, 0, 1, 0])

    path = tiny_gguf.write("qwen3_5_text", VARIANTS["qwen3_5_text"].gguf, tmp_path, edit=edit)
    (rope,) = open_model(path).whole.ropes
    assert rope.axes().tolist() == [0, 0, 2, 0]


@pytest.mark.parametrize("backend", drive.BACKENDS)
@torch.inference_mode()
def test_an_adapter_of_the_embedding_leaves_an_images_rows_alone(tmp_path, backend):
    file = tiny_gguf.write("llama2", VARIANTS["llama2"].gguf, tmp_path)
    trainee = Trainee(file.with_name("dense")).add_lora(("embed_tokens", "q_proj"))
    source = adapt(open_model(file), [(trainee.save(tmp_path / "adapter"), 1)])
    step = Step.of([range(12)], [0], [[0]], range(12))
    step = add_images(step, torch.randn(12, source.config.hidden_size))
    (ours,) = Runner(Decoder(source, drive.make_backend(backend)), 1, 12).logits(step)
    embeddings = trainee.model.get_input_embeddings()(torch.arange(12))
    embeddings[step.image_tokens] = torch.from_numpy(step.image_rows)
    expected = trainee.model(inputs_embeds=embeddings[None]).logits[0]
    torch.testing.assert_close(ours, expected, atol=3e-4, rtol=0)
