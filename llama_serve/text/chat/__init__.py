"""From messages, or a prompt in another model's format, to token ids."""
