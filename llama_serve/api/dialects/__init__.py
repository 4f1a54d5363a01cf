"""The HTTP APIs that the server speaks, each in a folder or module of its own."""
