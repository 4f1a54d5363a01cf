"""The body that Text Generation Inference's clients, such as llm.nvim, send to /generate."""

from msgspec import Struct

from llama_serve.api.http.body import Json
from llama_serve.errors import InputError

_RENAMED = {"max_new_tokens": "max_tokens", "stop_sequences": "stop"}
_UNSUPPORTED = "adapter_id decoder_input_details details top_n_tokens truncate watermark"
_WARPERS = {"temperature", "top_k", "top_p"}  # Any of these turns sampling on, as do_sample does.


class TgiRequest(Struct):
    inputs: str
    parameters: Json = {}
    stream: bool = False

    @property
    def opening(self) -> str:
        return self.inputs if self.parameters.get("return_full_text") else ""

    def as_completion(self) -> Json:
        """In the words of /v1/completions, which checks the values."""
        if self.stream:
            raise InputError("stream: to get a stream, send prompt in place of inputs")
        for name in filter(self.parameters.get, _UNSUPPORTED.split()):
            raise InputError(f"parameters.{name}: this route does not support it; leave it out")
        given = {_RENAMED.get(k, k): v for k, v in self.parameters.items() if v is not None}
        if given.get("do_sample") is False and _WARPERS.isdisjoint(given):
            given["temperature"] = 0
        return given | {"prompt": self.inputs}
