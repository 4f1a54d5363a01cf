"""Tiny random models with real tokenizers, and the transformers worker run in this process."""

import json
import shutil
from functools import cache

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

from llama_serve.config.settings import Settings
from llama_serve.files.model_kind import recognise
from llama_serve.hf_worker.loop import start
from llama_serve.ipc.messages import Job, Load
from llama_serve.text.tokenizers.pairs import EncoderText

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
FLAN = "google/flan-t5-small"
# By style: a repository, the files to take from it, and the size of its vocabulary.
TOKENIZERS = {
    "bert": (MINILM, ["vocab.txt"], 30_522),
    "gpt2": ("openai-community/gpt2", ["vocab.json", "merges.txt"], 50_257),
    "t5": (FLAN, ["tokenizer.json", "tokenizer_config.json"], 32_128),
}
SHAPE = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
T5_SHAPE = {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 2, "decoder_start_token_id": 0}
GPT2_IDS = dict.fromkeys(("bos_token_id", "eos_token_id"), 50_256)
TEXTS = [
    "The Quick Brown Fox",
    "def f(x):\n    return  [1, 23456]\n",
    "naïve 日本語 🦙",
    " spaces around ",
    "a",
    "A longer sentence, which leaves the others with some padding. " * 3,
]


def write(folder, auto_class, family, style, **options):
    repo, names, vocab_size = TOKENIZERS[style]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=vocab_size, **(SHAPE | options))
    model = getattr(transformers, auto_class).from_config(config)
    for key, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and key.endswith("weight")
        torch.nn.init.normal_(parameter, mean=is_scale, std=0.4)
    model.save_pretrained(folder)
    for name in names:
        shutil.copy(_download(repo, name), folder / name)
    if style == "gpt2":
        tokenizer = {"tokenizer_class": "GPT2Tokenizer", "pad_token": "<|endoftext|>"}
        edit(folder / "tokenizer_config.json", **tokenizer)
    if style == "bert":
        edit(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    return folder


_download = cache(hf_hub_download)


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


class InProcessWorker:
    def __init__(self, folder, **settings):
        settings, sent = Settings(threads=1, **settings), []
        load = Load("tiny", str(folder), recognise(folder, settings.role))
        self.runner = start(load, settings, sent.append)
        self.vocabulary, self.limits = sent

    @torch.inference_mode()
    def run(self, jobs):
        """Every Output, in the order of their making."""
        for job in jobs:
            self.runner.add(job)
        outputs = []
        while self.runner.is_busy:
            outputs += self.runner.step()
        return outputs

    def vectors(self, inputs):
        jobs = [Job(i, x.tokens, 0, second_segment=x.second_segment) for i, x in enumerate(inputs)]
        outputs = sorted(self.run(jobs), key=lambda output: output.id)
        return np.stack([np.frombuffer(output.vector, "<f4") for output in outputs])

    def embed(self, texts, prompt_name=None):
        text = EncoderText(self.vocabulary)
        return self.vectors(text.singles(texts, self.limits.max_seq_len, prompt_name))

    def score(self, query, documents):
        text = EncoderText(self.vocabulary)
        return self.vectors(text.pairs(query, documents, self.limits.max_seq_len))[:, 0]


def tokens_of(outputs, job_id):
    return [token for output in outputs if output.id == job_id for token in output.tokens]


def greedy(model, prompt, count):
    """The new tokens of transformers' own `generate`."""
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0].tolist()
    return ids[1:] if model.config.is_encoder_decoder else ids[len(prompt) :]
