"""A random model under a grammar: it takes any token that the grammar allows."""

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper

from llama_serve.engine.sampling.grammar import Matcher, _TokenizerAdapter
from llama_serve.engine.sampling.masks import compute_masks


class Walker:
    def __init__(self, text):
        self.text = text
        spellings = _TokenizerAdapter(text, text.tokenizer.size)
        self.vocabulary = LLTokenizer(TokenizerWrapper(spellings), eos_token=spellings.end_ids)

    def allows(self, grammar, tokens):
        matcher = Matcher(self.vocabulary, grammar)
        for token in tokens:
            matcher.accept(token)
        return not matcher.error

    def walk(self, grammar, closers, rng):
        """Return a whole reply's tokens. Chance alone would never end free text: `closers` do."""
        tokenizer, matcher, tokens = self.text.tokenizer, Matcher(self.vocabulary, grammar), []
        closers = [*map(tokenizer.encode, closers)]

        def list_allowed():
            assert not matcher.error, (matcher.error, tokenizer.decode(tokens))
            bits = compute_masks([matcher.allowed([])])[0].view(np.uint8)
            return np.unpackbits(bits, count=tokenizer.size, bitorder="little")

        while True:
            allowed = np.flatnonzero(list_allowed())
            run = [int(rng.choice(allowed))]
            if len(allowed) > 1000:
                run = rng.choice([run, *closers])
            for token in run:
                if not list_allowed()[token]:
                    break
                tokens.append(token)
                if token in self.text.end_ids:
                    return tokens
                matcher.accept(token)
