"""What record.py tries on a release. The tests read the recordings, and never this file.

Before recording a release, add here whatever it has gained.
"""

from tests.released.puppet import CALL, ENDLESS, FAIL, THINK
from tests.released.servers import API_KEY, SECRET

# For each of the server's flags, values that are not its default; every choice, if it has choices.
VALUES = {
    "model": ["org/name", "org/name:Q4_K_M"],
    "ckpt_dir": ["CodeLlama-13b-Instruct/"],
    "tokenizer_path": ["tokenizer.model"],
    "alias": ["smol"],
    "aliases": [["gpt-4o", "claude-*"]],
    "role": ["chat", "infill", "embedding", "rerank"],
    "chat_template": ["chatml", "{{ messages }}", "./chat.jinja"],
    "chat_template_file": ["chat.jinja"],
    "chat_template_kwargs": [{"enable_thinking": False}],
    "ranks": [2],
    "pipeline": [2],
    "device": ["cpu", "cuda", "cuda:1", "auto"],
    "backend": ["cpu", "cuda", "reference", "auto"],
    "dtype": ["bfloat16", "float16", "float32", "auto"],
    "quantize": ["int8", "int4"],
    "threads": [3],
    "eager": [True, False],
    "draft_tokens": [0, 256],
    "max_seq_len": [512],
    "max_batch_size": [4],
    "kv_cache_tokens": [4096],
    "memory_fraction": [0.25],
    "temperature": [0.7],
    "top_p": [0.5],
    "top_k": [20, -1],
    "min_p": [0.1],
    "repeat_penalty": [1.1],
    "presence_penalty": [-0.5],
    "frequency_penalty": [0.5],
    "seed": [7],
    "host": ["0.0.0.0"],
    "port": [8000, 0],
    "api_key": [["one", "1e5"]],
    "cors_origins": [["https://editor.example", "*"]],
    "allowed_hosts": [["llm.example", "*.example"]],
    "max_gen_len": [100],
    "max_queue": [0],
    "read_timeout": [1.5],
    "request_timeout": [90],
    "database": ["sqlite:///team.db", "team.db", "postgresql://ann@db.example/team"],
    "log_dialogs": [True, False],
    "share_cache": [True, False],
    "upstreams": [["http://one.example:8080", "https://two.example/v1"]],
    "upstream_api_key": ["theirs"],
    "upstream_timeout": [30],
    "register": ["http://gateway.example:8080"],
    "registration_secret": ["shared"],
    "advertise_url": ["http://member.example:8080"],
    "quiet": [True, False],
    "shutdown_timeout": [0],
    "max_restarts": [3],
    "collective_timeout": [10],
    "startup_timeout": [600],
}
# The flags without which another is refused.
NEEDS = {
    "log_dialogs": ["database"],
    "register": ["registration_secret"],
    "advertise_url": ["register", "registration_secret"],
}
# llama-server's flags that are more than another name for one of ours.
LLAMA_CPP_LINES = [
    *(f"-hf org/name {flag} name-Q8_0.gguf" for flag in ("-hff", "--hf-file")),
    *("--embedding", "--embeddings", "--rerank", "--reranking", "--embedding --reranking"),
    *(f"--pooling {kind}" for kind in ("mean", "cls", "last", "rank")),
    *("--reasoning-format auto", "--reasoning-format deepseek", "--seed -1", "-s -1"),
    *("--device none", "--device CUDA0,CUDA1", "--spec-type none", "--ctx_size 512"),
    *("-c 0", "-np -1", "-n -1", "-t -1"),
]
CHECK_FLAGS = [
    *(["--backend", name] for name in ("auto", "cpu", "cuda", "reference")),
    *(["--dtype", name] for name in ("auto", "bfloat16", "float16", "float32")),
    ["--quick"],
]
# Run in this order on a copy of the recorded database. Those that print JSON pin its content.
READING_COMMANDS = [
    "keys list --json",
    "usage --json",
    "usage bob --json",
    "usage --since 2020-01-31 --until 2999-01-31T09:00+01:00 --json",
    "usage --since 2999-01-31 --json",
    "usage --until 2020-01-31 --json",
    "dialogs",
    "dialogs ann --since 2020-01-31 --until 2999-01-31",
    "dialogs --since 2999-01-31",
    "dialogs --until 2020-01-31",
]
# Run in this order in an empty folder, where team.toml names the default database.
WRITING_COMMANDS = [
    "keys add defaults",
    "keys add a --quota 500000 --max_requests 2 --database llama_serve.db",
    "keys add b --quota 500k --max-requests unlimited --database sqlite:///llama_serve.db",
    "keys add c --quota 1.5M --key imported --config team.toml",
    "keys add d --quota 1,000 --key -",
    "keys set a --quota unlimited --max-requests 3 --config team.toml",
    "keys set b --quota 2B --max_requests 5 --reset --database llama_serve.db",
    "keys revoke c --config team.toml",
    "keys revoke d --database llama_serve.db",
    "keys list --config team.toml",
    "usage --config team.toml",
    "dialogs --config team.toml",
]
VARIABLES = [
    *("PYTHON", "HF_TOKEN", "HF_HOME", "HF_HUB_OFFLINE", "CXX", "LLAMA_SERVE_CPU_FLAGS"),
    *("XDG_CACHE_HOME", "CC", "TRITON_CACHE_DIR", "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"),
    *("SSL_CERT_FILE", "PGPASSWORD", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"),
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
]


def _said(text):
    return {"messages": [{"role": "user", "content": text}]}


SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}}
FUNCTION = {"name": "save", "parameters": SCHEMA}
TOOLS = {"tools": [{"type": "function", "function": FUNCTION}]}
GAP = {"input_prefix": "a", "input_suffix": "b"}
TOO_LONG = "word " * 300
LOGPROBS = {"logprobs": True, "top_logprobs": 1}

# Routes that generate text, with the body for a prompt, and the fields that cut a reply short.
WRITERS = {
    "/completion": (lambda text: {"prompt": text}, {"n_predict": 1}),
    "/v1/completions": (lambda text: {"prompt": text}, {"max_tokens": 1}),
    "/v1/chat/completions": (_said, {"max_completion_tokens": 1}),
    "/v1/responses": (lambda text: {"input": text}, {"max_output_tokens": 1}),
    "/v1/messages": (lambda text: _said(text) | {"max_tokens": 99}, {"max_tokens": 1}),
    "/api/chat": (_said, {"options": {"num_predict": 1}}),
    "/api/generate": (lambda text: {"prompt": text}, {"options": {"num_predict": 1}}),
}
# More bodies, each sent both for a whole reply and for a stream.
FEATURES = {
    "/completion": {
        "logprobs": {"prompt": "Hi", "n_probs": 1},
        "tokens and timings": {"prompt": "Hi", "return_tokens": True, "timings_per_token": True},
        "stop string": {"prompt": "Hi", "stop": ["there"], "logit_bias": [[5, 0.5], [6, False]]},
        "several": {"prompt": ["Hi", "Ho"], "n": 2},
        "chosen fields": {"prompt": "Hi", "response_fields": ["content", "timings/prompt_n"]},
        "foreign format": {"prompt": "[INST] Hi [/INST]"},
        "drafts": {"prompt": ENDLESS, "n_predict": 32},
    },
    "/infill": {"text": GAP, "logprobs": GAP | {"n_probs": 1}},
    "/v1/completions": {
        "logprobs": {"prompt": "Hi", "logprobs": 1},
        "echo": {"prompt": "Hi", "logprobs": 1, "echo": True},
        "usage": {"prompt": "Hi", "stream_options": {"include_usage": True}},
        "tokens": {"prompt": "Hi", "return_tokens": True},
        "suffix": {"prompt": "a", "suffix": "b"},
    },
    "/generate": {"text": {"prompt": "Hi"}},
    "/v1/chat/completions": {
        "reasoning": _said(THINK),
        "tool call": _said(CALL) | TOOLS,
        "function call": _said(CALL) | {"functions": [FUNCTION]},
        "logprobs": _said("Hi") | LOGPROBS,
        "usage": _said("Hi") | {"stream_options": {"include_usage": True}},
        "tokens and timings": _said("Hi") | {"return_tokens": True, "timings_per_token": True},
    },
    "/v1/responses": {
        "reasoning": {"input": THINK, "reasoning": {"effort": "low"}, "instructions": "Be brief."},
        "tool call": {"input": CALL, "tools": [{"type": "function", **FUNCTION}]},
        "custom tool": {"input": CALL, "tools": [{"type": "custom", "name": "save"}]},
        "namespace": {
            "input": CALL,
            "tools": [
                {
                    "type": "namespace",
                    "name": "functions",
                    "tools": [{"type": "function", **FUNCTION}],
                }
            ],
        },
    },
    "/v1/messages": {
        "reasoning": _said(THINK) | {"thinking": {"type": "enabled", "budget_tokens": 9}},
        "tool call": _said(CALL) | {"tools": [{"name": "save", "input_schema": SCHEMA}]},
        "stop string": _said("Hi") | {"stop_sequences": ["there"]},
    },
    "/api/chat": {
        "reasoning": _said(THINK) | {"think": True},
        "tool call": _said(CALL) | TOOLS,
        "logprobs": _said("Hi") | LOGPROBS,
        "load": {},
    },
    "/api/generate": {
        "reasoning": {"prompt": THINK, "think": True},
        "logprobs": {"prompt": "Hi", "raw": True} | LOGPROBS,
        "suffix": {"prompt": "a", "suffix": "b"},
        "load": {},
    },
}
RANKING = {"query": "a", "documents": ["b", "c"], "return_documents": True}
OFFER = {"name": "chat", "role": "chat", "aliases": ["other"], "max_seq_len": 512}
# Bodies for the routes that do not stream.
POSTS = {
    "/completions": {"text": {"prompt": "Hi"}},
    "/generate": {"TGI": {"inputs": "Hi", "parameters": {"max_new_tokens": 9}}},
    "/v1/engines/chat/completions": {"text": {"prompt": "Hi"}},
    "/v1/engines/chat/chat/completions": {"text": _said("Hi")},
    "/v1/engines/embed/embeddings": {"floats": {"input": "a"}},
    "/v1/messages/count_tokens": {"text": _said("Hi")},
    "/apply-template": {"text": _said("Hi")},
    "/tokenize": {"ids": {"content": "Hi"}, "pieces": {"content": "aé", "with_pieces": True}},
    "/detokenize": {"ids": {"tokens": [5, 6]}},
    "/api/show": {"chat": {"model": "chat"}, "embedding": {"name": "embed"}},
    "/v1/embeddings": {
        "floats": {"input": ["a", "b"]},
        "base64": {"input": "a", "encoding_format": "base64"},
        "truncated": {"input": TOO_LONG * 2},
        "content": {"content": "a"},
        "error": {"input": TOO_LONG * 2, "truncate": False},
    },
    "/embedding": {"floats": {"content": "a"}},
    "/embeddings": {"floats": {"input": "a"}},
    "/api/embed": {"floats": {"input": "a"}, "load": {}, "error": {"input": 5}},
    "/api/embeddings": {"floats": {"prompt": "a"}},
    "/rerank": {
        "documents": RANKING,
        "texts": {"query": "a", "texts": ["b"], "return_text": True},
        "error": {"query": "a"},
    },
    **{path: {"documents": RANKING} for path in ("/reranking", "/v1/rerank", "/v1/reranking")},
    "/page/inspect": {
        "chat": {"prompt": "[INST] Hi [/INST]"},
        "infill": {"prompt": "<PRE> a <SUF>b <MID>"},
    },
    "/props": {"unsupported": {}},
    "/slots/0": {"unsupported": {}},
}
GETS = [
    *("/health", "/props", "/props?model=embed", "/slots", "/slots?fail_on_no_slot=1"),
    *("/metrics", "/v1/metrics", "/v1/models", "/v1/models/gpt-4o", "/v1/engines"),
    *("/v1/engines/chat", "/api/version", "/api/tags", "/api/ps", "/page/status"),
    *("/", "/index.html", "/page/index.html", "/gateway/counts"),
]


def requests():
    """Each request's name, and the arguments of `servers.send`."""

    def post(path, name, body, **more):
        return f"POST {path}: {name}", {"route": f"POST {path}", "body": body, **more}

    def both_ways(path, name, body):
        yield post(path, name, body | {"stream": False})
        yield post(path, f"{name}, streamed", body | {"stream": True})

    for path, (body_for, limit) in WRITERS.items():
        hi = body_for("Hi")
        yield from both_ways(path, "text", hi)
        yield from both_ways(path, "token limit", hi | limit)
        yield from both_ways(path, "engine failure", body_for(FAIL))
        yield post(path, "stream left out", hi)
        yield post(path, "not JSON", "{")
        yield post(path, "context overflow", body_for(TOO_LONG))
        yield post(path, "unknown model", hi | {"model": "nobody"})
        yield post(path, "upstream is full", hi | {"model": "far"})
        yield post(path, "no key", hi, key=None)
        yield post(path, "quota is spent", hi, key="spent")
        yield post(path, "too many at once", hi, key="busy")
        yield post(path, "foreign origin", hi, headers={"Origin": "https://foreign.example"})
        yield f"GET {path}: wrong method", {"route": f"GET {path}"}
    for path, bodies in FEATURES.items():
        for name, body in bodies.items():
            yield from both_ways(path, name, body)
    for path, bodies in POSTS.items():
        yield from (post(path, name, body) for name, body in bodies.items())
    for route in [*(f"GET {path}" for path in GETS), "HEAD /", "HEAD /health"]:
        yield route, {"route": route}
    for path in ("/health", "/", "/gateway/counts"):
        yield f"GET {path}: no key", {"route": f"GET {path}", "key": None}
    for path in ("/nowhere", "/api/nowhere", "/v1/messages/nowhere", "/v1/responses/nowhere"):
        yield f"GET {path}: unknown path", {"route": f"GET {path}"}

    hi, origin = {"prompt": "Hi"}, {"Origin": "https://editor.example"}
    yield post("/completion", "X-Api-Key", hi, key=None, headers={"X-Api-Key": API_KEY})
    yield post("/completion", "listed origin", hi, headers=origin)
    asking = origin | {"Access-Control-Request-Headers": "authorization"}
    yield "preflight", {"route": "OPTIONS /v1/chat/completions", "key": None, "headers": asking}
    yield post("/completions", "OpenAI's SDK", hi, headers={"User-Agent": "OpenAI/Python"})
    yield post("/embeddings", "OpenAI's SDK", {"input": "a"}, headers={"X-Stainless-Lang": "js"})
    overflow = {"input": TOO_LONG, "stream": True}
    yield post("/v1/responses", "overflow in Codex", overflow, headers={"originator": "codex"})

    ticket = {"X-Gateway-Ticket": "ticket"}
    yield post("/completion", "from a gateway", hi, headers=ticket)
    yield post("/completion", "from a gateway, streamed", hi | {"stream": True}, headers=ticket)
    # Both offers are refused for their name, which leaves the gateway's list of models as it is.
    heartbeat = {"models": [OFFER], "port": "PEER_PORT", "api_key": "theirs", "lease_s": 7.0}
    yield post("/gateway/register", "by port", heartbeat, key=SECRET)
    yield post("/gateway/register", "by URL", heartbeat | {"url": "PEER_URL"}, key=SECRET)
    yield post("/gateway/register", "wrong secret", heartbeat)
    # This one is accepted. It comes last, so that no other recorded reply depends on it.
    joining = heartbeat | {"models": [OFFER | {"name": "far"}]}
    yield post("/gateway/register", "accepted", joining, key=SECRET)
