"""The requests that both servers get."""

from dataclasses import dataclass, field

CONTEXT = 512
SLOTS = 4
KEY = "conformance"
ORIGIN = "https://chat.example"


@dataclass(frozen=True)
class Case:
    route: str  # a method and a path
    body: object = None  # JSON, or bytes to send as they are
    headers: dict[str, str] = field(default_factory=lambda: {"Authorization": f"Bearer {KEY}"})


_SHORT = {"max_tokens": 4, "temperature": 0}
_PROMPT = "The capital of France is"
_MESSAGES = [{"role": "user", "content": "Name a city."}]
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def _native(**fields: object) -> Case:
    return Case("POST /completion", {"prompt": _PROMPT, **_SHORT, **fields})


def _text(**fields: object) -> Case:
    return Case("POST /v1/completions", {"prompt": _PROMPT, **_SHORT, **fields})


def _chat(**fields: object) -> Case:
    return Case("POST /v1/chat/completions", {"messages": _MESSAGES, **_SHORT, **fields})


CASES = {
    "health": Case("GET /health", headers={}),
    "health v1": Case("GET /v1/health", headers={}),
    "props": Case("GET /props"),
    "props set": Case("POST /props", {}),
    "slots": Case("GET /slots"),
    "slots save": Case("POST /slots/0?action=save", {"filename": "slot.bin"}),
    "metrics": Case("GET /metrics"),
    "metrics without key": Case("GET /metrics", headers={}),
    "models": Case("GET /v1/models"),
    "models without key": Case("GET /v1/models", headers={}),
    "unknown path": Case("GET /nothing"),
    "wrong method": Case("GET /completion"),
    "no key": Case("POST /completion", {"prompt": _PROMPT}, headers={}),
    "key in header": Case("POST /tokenize", {"content": "Hi"}, headers={"X-Api-Key": KEY}),
    "preflight": Case("OPTIONS /completion", headers={"Origin": ORIGIN}),
    "preflight from elsewhere": Case("OPTIONS /completion", headers={"Origin": "https://a.test"}),
    "tokenize": Case("POST /tokenize", {"content": _PROMPT, "add_special": True}),
    "tokenize pieces": Case("POST /tokenize", {"content": "A 🦙", "with_pieces": True}),
    "tokenize mixed": Case("POST /tokenize", {"content": ["A", 100]}),
    "tokenize nothing": Case("POST /tokenize", {}),
    "detokenize": Case("POST /detokenize", {"tokens": [100, 101]}),
    "apply-template": Case("POST /apply-template", {"messages": _MESSAGES}),
    "infill without markers": Case("POST /infill", {"input_prefix": "a", "input_suffix": "b"}),
    "native": _native(),
    "native plural": Case("POST /completions", {"prompt": _PROMPT, **_SHORT}),
    "native stream": _native(stream=True),
    "native stream timings": _native(stream=True, timings_per_token=True),
    "native ids": _native(prompt=[100, 101], return_tokens=True),
    "native mixed": _native(prompt=[100, "The", 101]),
    "native batch": _native(prompt=[_PROMPT, [100, 101]]),
    "native batch of one": _native(prompt=[_PROMPT]),
    "native batch stream": _native(prompt=[_PROMPT, "Hi"], stream=True),
    "native n_cmpl": _native(n_cmpl=2),
    "native n_probs": _native(n_probs=2),
    "native n_probs stream": _native(n_probs=2, stream=True),
    "native logprobs": _native(logprobs=2),
    "native fields": _native(response_fields=["content", "timings/prompt_n", "nothing"]),
    "native fields stream": _native(response_fields=["content"], stream=True),
    "native no fields": _native(response_fields=[""]),
    "native drafts": _native(prompt=" one two three" * 16, **{"speculative.n_max": 2}),
    "native stop": _native(stop=["Paris"]),
    "native bias": _native(logit_bias=[[100, False], ["Paris", 1.5]]),
    "native samplers": _native(samplers=["top_k", "top_p", "infill", "unknown"]),
    "native warm-up": _native(n_predict=0, samplers=[]),
    "native grammar": _native(grammar='root ::= "yes" | "no"'),
    "native schema": _native(json_schema=_SCHEMA),
    "native lenient": _native(top_k=None, model="any", id_slot=99, unknown=1, mirostat=0),
    "native n_indent": _native(n_indent=4, t_max_predict_ms=500),
    "native no prompt": Case("POST /completion", {}),
    "native empty prompt": _native(prompt=""),
    "native bad id": _native(prompt=[10**6]),
    "native bad grammar": _native(grammar="root ::= missing"),
    "native bad schema": _native(json_schema={"type": "nothing"}),
    "native bad json": Case("POST /completion", b"{"),
    "native wrong type": _native(temperature="hot"),
    "native mirostat": _native(mirostat=2),
    "native overflow": _native(prompt=[100] * (CONTEXT + 1)),
    "native overflow stream": _native(prompt=[100] * (CONTEXT + 1), stream=True),
    "text": _text(),
    "text stream": _text(stream=True),
    "text stream usage": _text(**_USAGE),
    "text batch": _text(prompt=[_PROMPT, "Hi"]),
    "text n": _text(n=2),
    "text logprobs": _text(logprobs=2),
    "text overflow": _text(prompt=[100] * (CONTEXT + 1)),
    "chat": _chat(),
    "chat stream": _chat(stream=True),
    "chat stream usage": _chat(**_USAGE),
    "chat n": _chat(n=2),
    "chat logprobs": _chat(logprobs=True, top_logprobs=2),
    "chat schema": _chat(response_format={"type": "json_object", "schema": _SCHEMA}),
    "chat grammar": _chat(grammar='root ::= "yes" | "no"'),
    "chat warm-up": _chat(n_predict=0, id_slot=7, samplers=[]),
    "chat no messages": Case("POST /v1/chat/completions", {}),
}
