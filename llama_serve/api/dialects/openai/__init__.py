"""OpenAI's API: chat completions, text completions, Responses and the list of models."""
