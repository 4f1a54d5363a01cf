"""How much one request's fields may hold, in every dialect. docs/api.md lists these numbers.

Each limit is well above what real clients send. Below it, time and memory grow linearly.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from llama_serve.errors import InputError

# Prompts
MAX_TEXT_CHARS = 4_000_000
MAX_TOKEN_IDS = 2_000_000
MAX_SPELLED_TOKENS = 262_144  # turned into text by /detokenize, or listed one by one in a reply
MAX_TEXT_PARTS = 4096  # strings among a prompt's ids, or infill's extra files; each tokenized alone

# Conversations
MAX_MESSAGES = 16_384  # Each tool call counts as a message too.
MAX_TOOLS = 1024
MAX_NAME_CHARS = 256
MAX_JSON_BYTES = 4_000_000  # of a field that may hold anything, such as `tools`

# Images
MAX_IMAGES = 256  # in one request
MAX_IMAGE_BYTES = 32 * 2**20  # of one file
MAX_IMAGE_PIXELS = 64_000_000

# Replies
MAX_CHOICES = 128
MAX_REPLIES = 1024  # prompts times choices
MAX_COPIED_ITEMS = 8_000_000  # Each reply has its own copy of its prompt and of the options.

# Options
MAX_STOPS = 256
MAX_STOP_CHARS = 1024
MAX_BIASES = 65_536
MAX_BIAS_TEXTS = 1024
MAX_BIAS_TEXT_CHARS = 1024
MAX_GRAMMAR_CHARS = 1_000_000  # or a JSON schema's
MAX_TOP_LOGPROBS = 100
MAX_NAMES = 256  # in `samplers` or `response_fields`

# Embeddings and reranking. Some clients send a whole corpus, so the reply's memory is the bound.
MAX_INPUTS = 32_768
MAX_EMBEDDING_NUMBERS = 2048 * 4096  # OpenAI's largest batch, of a wide model's vectors
MAX_DOCUMENTS = 2048

# What a gateway reads from an upstream
MAX_UPSTREAM_REPLY_BYTES = 32 * MAX_EMBEDDING_NUMBERS  # indented JSON, with 17 digits a number
MAX_UPSTREAM_EVENT_BYTES = 64 * 2**20  # or an error's body. Either may repeat the whole request.

# For the dialects' structs, so that an overlong value is refused while it is decoded.
MESSAGES_LIMIT, TOOLS_LIMIT = Meta(max_length=MAX_MESSAGES), Meta(max_length=MAX_TOOLS)
Name = Annotated[str, Meta(max_length=MAX_NAME_CHARS)]
Names = Annotated[list[Name], Meta(max_length=MAX_NAMES)]


def check_limit(field: str, count: int, things: str, limit: int) -> None:
    if count > limit:
        raise InputError(f"{field}: {count} {things}, but the limit is {limit}")


def check_json_size(field: str, value: object) -> int:
    """Return the number of bytes that `value` has as JSON, if that is within the limit."""
    check_limit(field, size := len(msgspec.json.encode(value)), "bytes of JSON", MAX_JSON_BYTES)
    return size
