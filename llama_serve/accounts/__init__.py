"""Personal keys, their quotas and usage, and the dialog log, on SQLite or PostgreSQL."""
