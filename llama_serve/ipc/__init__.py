"""How the API server talks to the engine and to transformers workers."""
