"""The decoder, written once against the back-end interface."""
