"""Log-probabilities as OpenAI's chat route lists them, which Ollama's routes do too."""

from collections.abc import Sequence

from llama_serve.api.core.generation import Generation
from llama_serve.api.http.body import Json
from llama_serve.ipc.messages import Logprobs


def logprob_entries(
    generation: Generation, tokens: Sequence[int], scores: Sequence[Logprobs]
) -> list[Json]:
    """An entry for each of `tokens` but an end token. Empty if logprobs were not asked for."""
    if not scores:
        return []

    def entry(token: int, logprob: float) -> Json:
        piece = generation.model.text.tokenizer.piece(token)
        return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}

    return [
        entry(token, score.logprob) | {"top_logprobs": [entry(*top) for top in score.top]}
        for token, score in zip(tokens, scores, strict=True)
        if token not in generation.job.stop_ids
    ]
