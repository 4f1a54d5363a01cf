"""Alembic runs this file, inside the transaction that `upgrade` has opened."""

from alembic import context

from llama_serve.accounts.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
