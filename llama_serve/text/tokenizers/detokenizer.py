"""Generated tokens to text, one at a time and at constant cost."""

import codecs

from llama_serve.text.tokenizers.base import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character, and hides markers.

    The markers that divide a reply into parts are not hidden, nor are those in `shown`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        drop_first_space: bool = False,
        shown: frozenset[int] = frozenset(),
    ) -> None:
        self._shown = shown
        self._tokenizer = tokenizer
        self._drop_space = drop_first_space or tokenizer.feeds_encoder
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        if token in self._tokenizer.hidden_ids and token not in self._shown:
            return ""
        text = self._utf8.decode(self._tokenizer.piece(token))
        if self._drop_space and text:
            self._drop_space = False
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        """U+FFFD if the reply ends inside a character."""
        return self._utf8.decode(b"", final=True)
