"""A GGUF file's header: its metadata, and where its tensors lie. The facade reads it too."""
