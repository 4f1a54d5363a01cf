"""`context` on /api/generate: the dialog so far as token ids, which the client sends back."""

from dataclasses import replace
from itertools import takewhile

from llama_serve.api.core.catalog import ServedModel
from llama_serve.api.core.chat import Chat, PreparedChat
from llama_serve.api.core.conversation import Turn
from llama_serve.api.core.generation import Generation
from llama_serve.api.core.options import check_context, check_token_ids
from llama_serve.api.dialects.ollama.request import GenerateRequest


def context_after(generation: Generation) -> list[int]:
    """The prompt and the reply, but not what ended the reply: the next prompt closes the turn.

    Token ids cannot stand for an image, so as in Ollama the context forgets it.
    """
    prompt = [*generation.prompt.tokens]
    for start, stop in reversed([s for image in generation.prompt.images for s in image.spans]):
        del prompt[start:stop]
    reply = generation.tokens
    if generation.stop_type == "eos":
        reply = reply[:-1]
    elif generation.stop_type == "word":  # A stop string may begin inside a token.
        reply = generation.model.text.tokenizer.encode_unparsed(generation.text)
    return prompt + reply


def continue_context(model: ServedModel, request: GenerateRequest) -> PreparedChat:
    """The request's `context`, then all that the template writes after an assistant's words."""
    context, tokenizer = request.context, model.text.tokenizer
    check_context(model, context)
    check_token_ids(model, context, "context")
    text = request.prompt
    # Clients repeat `system` in every request. Few templates allow a new one in mid-dialog.
    if request.system.strip() not in tokenizer.decode(context):
        text = f"{request.system}\n\n{text}"

    def after(reply: str) -> Chat:
        turns = [Turn("user", ["?"]), Turn("assistant", [reply]), request.user_turn(text)]
        return replace(request.to_chat(), turns=turns)

    # Two prompts that differ only in the earlier reply have the wanted tokens as their common end.
    prepared = after("yes").prepare(model)
    one, other = prepared.prompt.tokens, after("no").prompt(model).tokens
    pairs = zip(reversed(one), reversed(other), strict=False)
    ending = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    tokens = context + ending[::-1]
    images = [image.moved(len(tokens) - len(one)) for image in prepared.prompt.images]
    return prepared._replace(prompt=replace(prepared.prompt, tokens=tokens, images=images))
