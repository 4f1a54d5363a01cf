"""The API server: a child process of rank 0 that turns HTTP requests into Jobs, without torch."""
