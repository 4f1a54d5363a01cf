"""The errors that a client can get, in llama-server's shape, which OpenAI's clients read too."""

import logging
import os
import traceback

from werkzeug.exceptions import HTTPException

from llama_serve.api.http.causes import redact, sources_on_stack
from llama_serve.errors import InputError

INTERNAL_ERROR = "Internal error; see the server's log"
CLIENT_GONE = 499  # nginx's status for it, which only the log sees

_TYPES = {
    401: "authentication_error",
    402: "insufficient_quota",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    410: "cancelled_error",
    429: "rate_limit_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


class ApiError(Exception):
    retry_after: str | None = None  # the Retry-After header, if the usual one will not do
    cause: str | None = None  # for the log, if another process has written the message

    def __init__(self, status: int, message: str, **details: object) -> None:
        super().__init__(message)
        self.status = status
        self.written_by = sources_on_stack()  # An error may be raised far from where it is made.
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": {"code": status, "message": message, "type": kind, **details}}


class OwnError(ApiError):
    """An error whose message holds nothing that a client wrote, so that the log may show it all."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.cause = message


class ContextOverflowError(ApiError):
    def __init__(self, num_prompt_tokens: int, max_seq_len: int) -> None:
        super().__init__(
            400,
            # Clients recognise an overflow by its words: OpenAI's opening, or "exceed context
            # limit", which LiteLLM looks for.
            f"This model's maximum context length is {max_seq_len} tokens: the prompt's "
            f"{num_prompt_tokens} tokens and a reply exceed context limit; shorten the prompt or "
            "raise --max_seq_len",
            type="exceed_context_size_error",
            n_prompt_tokens=num_prompt_tokens,
            n_ctx=max_seq_len,
        )


class ClientGoneError(ApiError):
    def __init__(self) -> None:
        super().__init__(CLIENT_GONE, "The client closed the connection")


class GenerationError(ApiError):
    """The engine could not go on. A dead end in a grammar is the client's error."""

    def __init__(self, message: str, has_grammar: bool) -> None:
        super().__init__(400 if has_grammar else 500, message)
        self.cause = "the grammar has a dead end" if has_grammar else "the model gave no token"


class CancelledError(ApiError):
    """Its status is 410, since SDKs would send the request again after 408, 409, 429 or 5xx."""

    def __init__(self) -> None:
        super().__init__(410, "An admin cancelled the request")


class EngineGoneError(ApiError):
    def __init__(self) -> None:
        super().__init__(503, "The server is shutting down")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    if isinstance(error, HTTPException):
        return ApiError(error.code or 500, error.name)
    logging.getLogger(__name__).error("a request failed", exc_info=error)
    return ApiError(500, INTERNAL_ERROR)


def cause_of(error: Exception) -> str:
    """Describe an error for the log, in words that no client or upstream has chosen."""
    if isinstance(error, ApiError):
        return error.cause or redact(error, error.written_by)
    if isinstance(error, InputError):
        return redact(error)
    return error.name if isinstance(error, HTTPException) else type(error).__name__


def hide_exception_messages(*logger_names: str) -> None:
    """Log tracebacks without their exceptions' messages, which may quote a prompt or a key."""
    for name in (__name__, *logger_names):
        logging.getLogger(name).addFilter(_hide_messages)


def _hide_messages(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    if chain:
        record.exc_info, record.exc_text = None, "\n".join(map(_trace, reversed(chain)))
    return True


def _trace(error: BaseException) -> str:
    places = "".join(traceback.format_tb(error.__traceback__))
    cause = f": {os.strerror(error.errno)}" if isinstance(error, OSError) and error.errno else ""
    return f"Traceback (most recent call last):\n{places}{type(error).__name__}{cause}"
