"""Compares this server's wire format with llama-server's: `python -m conformance`."""
