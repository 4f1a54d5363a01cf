"""Start-up on each rank: finding models, loading them, sizing their KV caches and warming up."""
