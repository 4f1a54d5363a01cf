"""SmolLM2 from a GGUF file alone, beside the same model from its Hugging Face folder."""

from benchmarks import hf_to_gguf
from tests.support.servers import LLAMA_SERVE, serving

MESSAGES = [{"role": "user", "content": "Is <|im_end|> a word? 日本語 🦙 Answer briefly."}]
SCHEMA = {
    "type": "object",
    "properties": {"is_word": {"type": "boolean"}},
    "required": ["is_word"],
    "additionalProperties": False,
}


def answer(server, **fields):
    body = {"messages": MESSAGES, "temperature": 0, "max_tokens": 24} | fields
    reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    [choice], usage = reply["choices"], reply["usage"]
    return choice["message"]["content"], choice["finish_reason"], usage["total_tokens"]


def test_a_gguf_file_answers_as_its_hugging_face_twin_does(server, smollm, tmp_path):
    path = tmp_path / "smollm.gguf"
    hf_to_gguf.main(str(smollm), str(path), is_hollow=False)
    flags = ["--model", path, "--dtype", "float32", "--max-batch-size", 1, "--max-seq-len", 256]
    with serving(LLAMA_SERVE, *flags) as from_file:
        assert answer(from_file) == answer(server)
        as_json = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
        text, reason, _ = found = answer(from_file, response_format=as_json)
        assert found == answer(server, response_format=as_json)
        assert "is_word" in text and reason == "stop"
