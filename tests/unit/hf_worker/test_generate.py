"""Text from other architectures, against transformers' own `generate`."""

import msgspec
import pytest
import torch
import transformers

from llama_serve.ipc.messages import Job, Occupancy, Sampling
from tests.support import hf_models
from tests.support.hf_models import GPT2_IDS, InProcessWorker, greedy, tokens_of

GREEDY = Sampling(temperature=0)
PROMPTS = [[7, 8, 9, 10, 11, 12, 13, 14, 15], [400], [33, 44, 55]]
CAUSAL, SEQ2SEQ = "AutoModelForCausalLM", "AutoModelForSeq2SeqLM"
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "forced_eos_token_id": None}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return hf_models.write(tmp_path_factory.mktemp("gpt2"), CAUSAL, "gpt2", "gpt2", **GPT2_IDS)


@pytest.fixture(scope="module")
def worker(gpt2):
    return InProcessWorker(gpt2, max_batch_size=2, max_seq_len=5000)


@pytest.mark.parametrize(
    ("auto_class", "family", "options"),
    [
        (CAUSAL, "gpt2", {}),
        (CAUSAL, "gemma2", {"sliding_window": 4, "num_key_value_heads": 1, "head_dim": 8}),
        (CAUSAL, "mamba", {}),  # Its cache is a state,
        (CAUSAL, "openai-gpt", {}),  # and this one has none.
        (SEQ2SEQ, "t5", hf_models.T5_SHAPE),
        (SEQ2SEQ, "bart", BART),
    ],
)
def test_jobs_that_take_turns_write_what_transformers_does(tmp_path, auto_class, family, options):
    folder = hf_models.write(
        tmp_path, auto_class, family, "t5", tie_word_embeddings=False, **options
    )
    if family == "bart":
        hf_models.edit(folder / "generation_config.json", forced_bos_token_id=5)
    outputs = InProcessWorker(folder).run(
        [Job(i, prompt, 8, GREEDY) for i, prompt in enumerate(PROMPTS)]
    )
    assert [output.id for output in outputs] == [0, 1, 2] * 8
    model = getattr(transformers, auto_class).from_pretrained(folder)
    for index, prompt in enumerate(PROMPTS):
        assert tokens_of(outputs, index) == greedy(model, prompt, 8 + (family == "bart"))[-8:]


def test_a_long_prompt_does_not_hold_up_a_stream(worker):
    outputs = worker.run([Job(0, [5] * 1000, 1), Job(1, [5], 8)])
    assert [output.id for output in outputs].index(0) == 3


@pytest.mark.parametrize("length", [295, 400])
def test_a_rotation_that_changes_with_the_length(tmp_path, length):
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    options = {"original_max_position_embeddings": 300, "pad_token_id": 0, "eos_token_id": 1}
    rope = {"rope_type": "longrope", **factors}
    folder = hf_models.write(tmp_path, CAUSAL, "phi3", "t5", rope_parameters=rope, **options)
    prompt = list(range(5, 5 + length))
    outputs = InProcessWorker(folder).run([Job(0, prompt, 10, GREEDY, num_top_logprobs=0)])
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(folder), tokens_of(outputs, 0)
    logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=1).logits[0, 0]
    expected = logits.log_softmax(dim=0)[tokens[-1]].item()
    assert outputs[-1].logprobs[0].logprob == pytest.approx(expected, abs=1e-4)


def test_learned_positions_bound_the_context(worker):
    assert worker.limits.max_seq_len == 1024


@torch.inference_mode()
def test_a_cancelled_job_gives_its_place_to_the_next(worker):
    for index in range(4):
        worker.runner.add(Job(index, PROMPTS[2], 2, GREEDY))
    worker.runner.step()
    assert worker.runner.occupancy == Occupancy(2, 2, 3)
    worker.runner.remove(0)
    worker.runner.remove(2)
    assert [output.id for output in worker.run([])] == [1, 3, 1, 3]
    assert worker.runner.occupancy == Occupancy()


def test_a_job_that_fails_ends_alone(worker):
    outputs = worker.run([Job(0, [10**6], 3), Job(1, [5], 3)])
    assert (outputs[0].finish, outputs[0].error[:16]) == ("error", "the model failed")
    assert (len(tokens_of(outputs, 1)), outputs[-1].finish) == (3, "length")


def test_seeds_biases_penalties_and_stop_ids(worker):
    def write(stop_ids=(), **sampling):
        job = Job(0, PROMPTS[0], 6, Sampling(**sampling), frozenset(stop_ids))
        return tokens_of(worker.run([job, Job(1, [5], 4)]), 0)

    seeded = write(seed=1)
    assert write(seed=1) == seeded != write(seed=2)
    assert write([seeded[2]], seed=1) == seeded[:3]
    assert write(seed=1, top_k=1) == write(temperature=0) != seeded
    assert write(temperature=0, logit_bias={77: 100}) == [77] * 6
    assert write(temperature=0, logit_bias={77: 100}, presence_penalty=500).count(77) == 1


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_logprobs_of_prompt_and_reply(gpt2, worker, max_tokens):
    prompt = list(range(257))  # It takes two turns.
    job = Job(0, prompt, max_tokens, Sampling(seed=1, logit_bias={9: 5}), num_top_logprobs=2)
    outputs = worker.run([msgspec.structs.replace(job, score_prompt=True)])
    tokens = job.prompt + tokens_of(outputs, 0)
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
    table = model(torch.tensor([tokens])).logits[0].log_softmax(dim=1)
    found = [each for output in outputs for each in output.prompt_logprobs + output.logprobs]
    assert len(outputs[0].prompt_logprobs) == len(job.prompt) - 1
    for row, token, each in zip(table[:-1], tokens[1:], found, strict=True):
        assert each.logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert [token_id for token_id, _ in each.top] == row.topk(2).indices.tolist()
