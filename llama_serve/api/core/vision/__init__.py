"""Images in requests: reading them, the vision tower's worker, and the cache of their rows."""
