"""The inference engine: continuous batching, the KV cache, sampling and the ranks' loops."""
