"""The HTTP facade: a child process of rank 0 that turns requests into Jobs, without torch."""
