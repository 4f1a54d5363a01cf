"""The deliberate differences from llama-server. docs/api.md has a row for each."""

import re
from typing import NamedTuple


class Deliberate(NamedTuple):
    reason: str
    cases: str  # a regular expression for the case's name
    difference: str  # and one for the end of "place: ours / theirs"

    def covers(self, case: str, difference: str) -> bool:
        is_meant = re.search(rf"(^|\.)({self.difference})$", difference)
        return bool(is_meant and re.fullmatch(self.cases, case))


def _lacking(keys: str) -> str:
    return rf"({'|'.join(keys.split())}): absent / \w+"


def _added(keys: str) -> str:
    return rf"({'|'.join(keys.split())}): \w+ / absent"


_SETTINGS = r"(generation_settings|params)\." + _lacking(
    "dynatemp_exponent "
    "mirostat_(eta|tau) grammar_(lazy|triggers) preserved_tokens n_discard backend_sampling "
    "chat_format generation_prompt reasoning_(format|in_content) speculative.types "
    "adaptive_(decay|target)"
)

DELIBERATE = [
    Deliberate(
        "A field that cannot be honoured",
        "native (wrong type|mirostat|bad grammar)",
        "status: 400 / 200",
    ),
    Deliberate("An empty prompt", "native empty prompt", "status: 400 / 200"),
    Deliberate("A body that is not JSON", "native bad json", "status: 400 / 500"),
    Deliberate("A wrong method", "wrong method", "status: 405 / 404"),
    Deliberate("`/v1/models` without the key", "models without key", "status: 401 / 200"),
    Deliberate("An origin that is not listed", "preflight from elsewhere", "origin: absent / .*"),
    Deliberate("`prompt_format`", "native.*", _added("prompt_format")),
    Deliberate("Generation settings", "native.*|props", _SETTINGS),
    Deliberate(
        "More in `/props`",
        "props",
        _added(
            "backend dtype quantization ranks stages kv_cache_tokens kv_dtype tool_syntax "
            "params.(grammar|logit_bias|stop|dry_sequence_breakers)"
        ),
    ),
    Deliberate(
        "Less in `/props`",
        "props",
        _lacking("(web)?ui(_settings)? cors_proxy_enabled chat_template_caps"),
    ),
    Deliberate(
        "Less in `/v1/models`",
        "models",
        _lacking(r"models aliases\[] tags meta.(n_embd|n_params|size|vocab_type)"),
    ),
    Deliberate("More in `/v1/models`", "models", r"role: '\w+' / absent"),
    Deliberate(
        "`/metrics`",
        "metrics",
        _added(r"llamacpp:kv_cache_\w+ llama_serve:\w+")
        + "|"
        + _added(r"llamacpp:prompt_tokens_cached_total llamacpp:spec_decode_num_\w+_tokens_total")
        + "|"
        + _lacking(r"llamacpp:(n_\w+|\w+_num_drafts_total)"),
    ),
    Deliberate("Speculation", "(native|text|chat).*", _added("draft_n draft_n_accepted")),
    Deliberate("`usage` in a text stream", "text stream", _lacking("usage")),
    Deliberate(
        "`logprobs` of a text completion",
        "text logprobs",
        _lacking("content") + "|" + _added("tokens token_logprobs top_logprobs text_offset"),
    ),
    Deliberate(
        "`logprobs` of a chat completion",
        "chat.*",
        rf"logprobs(\.refusal)?: null / absent|(content|top_logprobs)\[]\.{_lacking('id')}",
    ),
    Deliberate("A chat stream's first delta", "chat stream.*", r"content: string / null\|string"),
]
