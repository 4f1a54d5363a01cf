"""Reads a file of API keys, in llama-server's format."""

from pathlib import Path

from llama_serve.encoding import read_text
from llama_serve.errors import FatalError


def read_key_file(path: str) -> tuple[str, ...]:
    """Return the keys: one for each line that is neither blank nor a # comment.

    A file without a key is an error, where llama-server would start with no key needed. Errors
    leave out the path, since someone may have given the key itself by mistake.
    """
    try:
        lines = [line.strip() for line in read_text(Path(path).expanduser()).splitlines()]
    except OSError as error:
        raise FatalError(f"cannot read the key file: {error.strerror}") from None
    except RuntimeError:
        raise FatalError("cannot read the key file: the name after its ~ is no user's") from None
    except ValueError:
        raise FatalError("cannot read the key file; save it as UTF-8") from None
    keys = tuple(line for line in lines if line and not line.startswith("#"))
    if not keys:
        raise FatalError("the key file holds no key")
    return keys
