"""The API server in this process, with tiny vocabularies and fake engines that check jobs."""

import contextlib
import math
import socket
import struct
import threading
from itertools import chain, repeat
from unittest.mock import Mock

import msgspec
import tokenizers
from msgspec.structs import replace

from llama_serve.api.app import ApiServer
from llama_serve.api.core.catalog import ServedModel
from llama_serve.api.core.embedding import EncoderModel
from llama_serve.api.core.engine_client import EngineLink
from llama_serve.api.http.waitress import Client
from llama_serve.config.settings import Settings
from llama_serve.ipc.messages import (
    Job,
    Logprobs,
    Output,
    Outputs,
    Ready,
    ToApiServer,
    ToEngine,
    Vocabulary,
)
from llama_serve.ipc.pipe import Pipe
from llama_serve.text.load import read_model_text
from llama_serve.text.tokenizers.pairs import EncoderText
from tests.unit.text import coders
from tests.unit.text.tool_models import FAMILIES

SETTINGS = Settings(quiet=True)
WIDTH = 4  # of an embedding
# By name: the vocabulary, the template and the context.
DECODERS = {
    "hermes": ("qwen", FAMILIES["hermes"][0], 2048),
    "xml": ("qwen", FAMILIES["xml"][0], 2048),
    "llama3": ("qwen", FAMILIES["llama3"][0], 2048),
    "mistral": ("codellama", FAMILIES["mistral"][0], 2048),
    "zephyr": ("codellama", "zephyr", 2048),
    "cramped": ("codellama", None, 32),
}


class Rig:
    """Every job is answered with `reply`. What is wrong with one is added to `faults`."""

    def __init__(self, folder):
        self.reply, self.jobs, self.faults = "Hello", [], []
        self._sockets = []
        api, models = ApiServer(SETTINGS), []
        for name, (vocabulary, template, max_seq_len) in DECODERS.items():
            text = read_model_text(coders.write_coder(vocabulary, folder), chat_template=template)
            size = text.tokenizer.size + 3  # Models pad their vocabularies.
            parts = self._parts(name, folder, size, max_seq_len, text.tokenizer)
            models.append(ServedModel(role="chat", text=text, **parts))
        for role in ("embedding", "rerank"):
            encoder = EncoderText(Vocabulary(_word_pieces(), {"query": "a a "}))
            parts = self._parts(role, folder, 5, 16)
            models.append(EncoderModel(role=role, encoder=encoder, **parts))
        by_name = {model.name: model for model in models}
        loader = Mock(find=lambda settings: settings.alias, load=lambda name, *_: by_name[name])
        api.take_models(loader, models)
        self._catalog = api.catalog
        api.is_loading = False
        self.app, self._client = api.app, api.app.test_client()

    def send(self, path, method="POST", **request):
        self.jobs.clear()
        self.faults.clear()
        if path.endswith("/models/sse"):  # It ends only when its client leaves.
            is_gone = chain([False] * 2, repeat(True)).__next__
            request["environ_overrides"] = {"llama_serve.client": Client(is_gone)}
        response = self._client.open(path, method=method, buffered=True, **request)
        for model in self._catalog.models:
            if model.state != "loaded":
                self._client.post("/models/load", json={"model": model.name, "wait": True})
        return response

    def close(self):
        for end in self._sockets:
            end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _parts(self, name, folder, vocab_size, max_seq_len, tokenizer=None):
        limits = Ready("cpu", "float32", 1, vocab_size, max_seq_len, 4096, 4, 4096, None, 1, WIDTH)
        ours, theirs = socket.socketpair()
        link = EngineLink(Pipe(ours.detach(), ToApiServer))
        self._sockets.append(theirs)
        pipe = Pipe(theirs.dup().detach(), ToEngine)
        _until_closed(link.deliver_outputs)
        _until_closed(lambda: self._serve(pipe, limits, tokenizer))
        return {
            "name": name,
            "settings": replace(SETTINGS, alias=name),
            "folder": str(folder),
            "limits": limits,
            "link": link,
        }

    def _serve(self, pipe, limits, tokenizer):
        while True:
            if isinstance(job := pipe.receive(), Job):
                self.jobs.append(job)
                self.faults += _broken_rules(job, limits)
                if tokenizer:
                    outputs = _steps(job, tokenizer.encode(self.reply), limits.vocab_size)
                else:
                    vector = struct.pack(f"<{WIDTH}f", *[len(job.prompt) % 3] * WIDTH)
                    outputs = [Output(job.id, [], 0, 0.1, "stop", vector=vector)]
                pipe.send(Outputs(outputs))


def _until_closed(work):
    def run():
        with contextlib.suppress(EOFError):
            work()

    threading.Thread(target=run, daemon=True).start()


def _broken_rules(job, limits):
    sampling = job.sampling
    ids = [*job.prompt, *job.stop_ids, *sampling.logit_bias]
    floats = [value for value in msgspec.structs.astuple(sampling) if isinstance(value, float)]
    rules = {
        "a prompt": job.prompt,
        "known ids": all(0 <= token < limits.vocab_size for token in ids),
        "the context": 0 <= job.max_tokens <= limits.max_seq_len - len(job.prompt),
        "fp32": all(abs(value) < 1e30 for value in floats),
        "biases": all(abs(b) < 1e30 or b == -math.inf for b in sampling.logit_bias.values()),
        "temperature": sampling.temperature == 0 or sampling.temperature > 1e-30,
        "cuts": 0 <= sampling.top_p <= 1 and 0 <= sampling.min_p <= 1,
        "top_k": 0 <= sampling.top_k < limits.vocab_size,
        "repeats": sampling.repeat_penalty > 0 and -1 <= sampling.repeat_last_n < 2**31,
        "seed": 0 <= (sampling.seed or 0) < 2**64,
        "drafts": 0 <= job.max_draft_tokens <= SETTINGS.draft_tokens,
        "top logprobs": 0 <= (job.num_top_logprobs or 0) < limits.vocab_size,
    }
    return [name for name, holds in rules.items() if not holds]


def _steps(job, tokens, vocab_size):
    """A token each, until a stop id or the limit. A padding id has a log-probability of -inf."""
    scores = Logprobs(-0.5, [(vocab_size - 1, -math.inf)] * (job.num_top_logprobs or 0))
    logprobs = [] if job.num_top_logprobs is None else [scores]
    of_prompt = logprobs * (len(job.prompt) - 1) if job.score_prompt else []
    if job.max_tokens == 0:
        return [Output(job.id, [], 0, 0.0, "length", prompt_logprobs=of_prompt)]
    outputs = []
    for count, token in enumerate([*tokens, min(job.stop_ids)], start=1):
        at_limit = "length" if count == job.max_tokens else None
        finish = "stop" if token in job.stop_ids else at_limit
        outputs.append(Output(job.id, [token], 0, 0.0, finish, "", logprobs, of_prompt))
        of_prompt = []
        if finish:
            break
    return outputs


def _word_pieces():
    """BERT's pipeline. The last marker lies past the model's vocabulary."""
    words = ["[UNK]", "[CLS]", "[SEP]", "a", "word", "</s>"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({w: i for i, w in enumerate(words)})
    )
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer.to_str()
