"""What every dialect shares: the catalog of models, and the path from a prompt to a reply."""
