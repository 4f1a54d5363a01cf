"""Valid requests, between them with nearly every field, for the fuzzer to start from."""

SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "maxLength": 9},
        "count": {"anyOf": [{"$ref": "#/$defs/small"}, {"type": "null"}]},
    },
    "required": ["text"],
    "$defs": {"small": {"enum": [1, 2]}},
}
SAMPLING = {
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "seed": 1,
    "repeat_penalty": 1.1,
    "repeat_last_n": 8,
    "presence_penalty": 0.5,
    "stop": ["word", "</s>"],
    "logit_bias": [[5, 1.5], ["a", False]],
    "samplers": ["top_k", "temperature", "penalties", "infill"],
    "speculative.n_max": 2,
}
USER = {"role": "user", "content": "Hi"}
FUNCTION = {"name": "save", "description": "Save it.", "parameters": SCHEMA, "strict": True}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"id": "1", "function": {"name": "save", "arguments": '{"text": "a"}'}}
TEXT = {"type": "text", "text": "Hi"}
FORMAT = {"type": "json_schema", "schema": SCHEMA}

_COMPLETIONS = [
    {"prompt": "[INST] Hi [/INST]", "max_tokens": 9, "stream": False, **SAMPLING},
    {"prompt": ["<PRE> a <SUF>b <MID>", [5, "a"]], "n": 2, "logprobs": 2, "stream": True},
    {"prompt": [5, 6], "grammar": 'root ::= [a-z]{1,9} | "(" root ")"', "logit_bias": {"7": -1}},
    {"prompt": "Hi", "json_schema": SCHEMA, "raw": True, "return_tokens": True},
]
_TEXT_COMPLETIONS = [
    *_COMPLETIONS,
    {"prompt": "a", "suffix": "b", "stream": True, "stream_options": {"include_usage": True}},
    {"prompt": "é🦙", "echo": True, "logprobs": 1, "max_tokens": 0, "best_of": 1},
]
_CHATS = [
    {"messages": [USER, {"role": "assistant", "content": "So"}], "stream": False, **SAMPLING},
    {
        "messages": [
            {"role": "system", "content": [TEXT], "name": "a"},
            {"role": "user", "content": [TEXT, {"type": "image_url"}]},
            {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [CALL, CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "Done"},
        ],
        "tools": [TOOL],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "stream": True,
    },
    {"messages": [USER], "functions": [FUNCTION], "logprobs": True, "top_logprobs": 2, "n": 2},
    {
        "messages": [USER],
        "response_format": FORMAT,
        "reasoning_effort": "none",
        "chat_template_kwargs": {"enable_thinking": True, "eos_token": "."},
        "skip_special_tokens": False,
    },
]
_MESSAGES = [
    {"messages": [USER], "system": [TEXT], "stop_sequences": ["a"], "max_tokens": 9, "top_k": 5},
    {"messages": [USER], "output_config": {"format": FORMAT, "effort": "low"}, "stream": True},
    {
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": TEXT | {"data": "a"}}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "tool_use", "id": "1", "name": "save", "input": {"text": "a"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "content": [TEXT]}]},
        ],
        "tools": [{"name": "save", "input_schema": SCHEMA, "input_examples": [{"text": "a"}]}],
        "tool_choice": {"type": "tool", "name": "save"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
        "stream": True,
    },
]
_RESPONSES = [
    {"input": "Hi", "instructions": "a", "text": {"format": FORMAT}, "max_output_tokens": 9},
    {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [TEXT]},
            {"type": "additional_tools", "tools": [{"type": "custom", "name": "run"}]},
            {"type": "configuration_update", "tools": {"remove": [{"name": "run"}]}},
            {"type": "function_call", "call_id": "1", **CALL["function"]},
            {"type": "function_call_output", "call_id": "1", "output": "Done"},
        ],
        "tools": [
            {"type": "custom", "name": "save", "format": {"definition": "a"}},
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "save"}]},
        "metadata": {"a": 0.5},
        "stream": True,
    },
]
_EMBEDDINGS = [
    {"input": ["a word", [1, 3, 2]], "dimensions": 2, "encoding_format": "base64"},
    {"content": "word " * 20, "embd_normalize": 0, "prompt_name": "query", "truncate": True},
]

# By a route's path. Paths that share a view share their bodies.
BODIES = {
    "/completion": [
        *_COMPLETIONS,
        {"prompt": "a", "n_probs": 1, "response_fields": ["timings/cache_n"], "ignore_eos": True},
    ],
    "/infill": [
        {"input_prefix": "a", "input_suffix": "b", "prompt": "c", "n_indent": 2, "n_predict": 9},
        {"input_prefix": "", "input_suffix": "", "input_extra": [{"filename": "f", "text": "a"}]},
    ],
    "/v1/completions": _TEXT_COMPLETIONS,
    "/generate": [
        {"inputs": "a", "parameters": {"max_new_tokens": 9, "do_sample": False, "stop": ["a"]}},
        {"prompt": "a", "suffix": "b"},
    ],
    "/v1/chat/completions": _CHATS,
    "/v1/chat/completions/input_tokens": _CHATS,
    "/apply-template": _CHATS,
    "/v1/messages": _MESSAGES,
    "/v1/messages/count_tokens": _MESSAGES,
    "/v1/responses": _RESPONSES,
    "/v1/responses/input_tokens": _RESPONSES,
    "/api/chat": [
        {"messages": [USER], "options": {"num_predict": 9, **SAMPLING}, "format": "json"},
        {
            "messages": [
                USER | {"images": ["a"]},
                {"role": "assistant", "tool_calls": [{"function": {"name": "save"}}]},
                {"role": "tool", "tool_name": "save", "content": "Done"},
            ],
            "tools": [TOOL],
            "think": "low",
            "top_logprobs": 1,
            "stream": False,
        },
    ],
    "/api/generate": [
        {"prompt": "Hi", "system": "a", "format": SCHEMA, "keep_alive": 9, "stream": False},
        {"prompt": "a", "suffix": "b", "raw": True, "logprobs": True},
        {"prompt": "Hi", "system": "a", "context": [5, 6]},
    ],
    "/api/show": [{"name": "hermes"}],
    "/tokenize": [{"content": ["é🦙", 5], "add_special": True, "with_pieces": True}],
    "/detokenize": [{"tokens": [1, 3, 4]}],
    "/page/inspect": [{"prompt": "[INST] Hi [/INST]"}, {"prompt": "<PRE> a <SUF>b <MID>"}],
    "/page/markdown": [{"text": "# A\n\n- *b* `c`\n\n|d|\n|-|\n|e|f|\n\n```py\nx = 1"}],
    "/page/read_reply": [
        {"reply": '<think>Hm</think>So<tool_call>{"name": "f", "arguments": {}}</tool_call>'},
        {"reply": "Hi", "tools": [{"function": {"name": "f"}}], "enable_thinking": False},
    ],
    "/v1/embeddings": _EMBEDDINGS,
    "/embedding": _EMBEDDINGS,
    "/api/embed": [{"input": ["a", "word"], "dimensions": 2, "options": {"num_ctx": 8}}],
    "/models/unload": [{"model": "cramped", "force": True, "wait": True}],
    "/api/embeddings": [{"prompt": "a word"}],
    "/rerank": [
        {"query": "a", "documents": ["word", {"text": "a"}], "top_n": 1, "return_documents": True},
        {"query": "a " * 20, "texts": ["word"], "raw_scores": False, "truncate": True},
    ],
}
# These refuse every body here. To take members, a gateway would call the addresses that it is sent.
REFUSING = {"/props": 501, "/gateway/register": 404, "/admin/requests/0/cancel": 404}
REFUSING |= {"/models/load": 400, "/admin/reload": 400}
