"""llama-server's /infill, as llama.vim and llama.vscode call it.

Editors send more text than may fit and cannot shorten it on request, so this route trims.
"""

from typing import Annotated

import flask
from msgspec import Meta, Struct

from llama_serve.api.core.catalog import current_model, needs
from llama_serve.api.core.options import read_request
from llama_serve.api.dialects.llama_cpp.completion import CompletionOptions, respond
from llama_serve.api.http.errors import OwnError
from llama_serve.config.limits import MAX_TEXT_PARTS
from llama_serve.text.chat.infill import NoInfillMarkers

MAX_REPLY_SHARE = 1 / 4  # of the context, which trimming keeps free for the reply

routes = flask.Blueprint("infill", __name__)


class _Chunk(Struct):
    text: str
    filename: str | None = None


class _InfillRequest(CompletionOptions, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[_Chunk], Meta(max_length=MAX_TEXT_PARTS)] = []
    prompt: str = ""  # the cursor's line, up to the cursor

    def max_prompt_tokens(self, max_seq_len: int) -> int:
        asked = max_seq_len if self.token_limit is None else self.token_limit
        reply = min(asked, int(max_seq_len * MAX_REPLY_SHARE))
        return max_seq_len - max(reply, 1)


@routes.post("/infill")
@needs("infill")
def infill() -> flask.Response:
    model = current_model()
    if not model.text.prompts.can_infill:
        raise OwnError(501, str(NoInfillMarkers()))
    request = read_request(_InfillRequest)
    prompt = model.text.prompts.from_infill(
        request.input_prefix + request.prompt,
        request.input_suffix,
        [(chunk.filename or "tmp", chunk.text) for chunk in request.input_extra],
        request.max_prompt_tokens(model.limits.max_seq_len),
    )
    return respond(model, [prompt], request)
