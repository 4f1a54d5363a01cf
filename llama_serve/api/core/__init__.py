"""What every dialect shares: the catalog of models, and the way from a prompt to a reply."""
