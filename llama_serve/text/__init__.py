"""Between text and token ids: tokenizers, chat templates, prompt formats and stop strings."""
