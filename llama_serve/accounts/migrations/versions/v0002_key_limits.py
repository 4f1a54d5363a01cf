"""A key's weight, expiry, models, rates, renewing quota and access.

It only adds columns that may be left out, so it rewrites no row, and an older server that shares a
PostgreSQL database can go on writing its charges.
"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    time = sa.DateTime(timezone=True)
    op.add_column("api_keys", sa.Column("weight", sa.Float, nullable=False, server_default="1"))
    op.add_column("api_keys", sa.Column("expires_at", time))
    op.add_column("api_keys", sa.Column("models", sa.JSON))
    op.add_column("api_keys", sa.Column("requests_per_minute", sa.BigInteger))
    op.add_column("api_keys", sa.Column("tokens_per_minute", sa.BigInteger))
    op.add_column("api_keys", sa.Column("renews", sa.Text))
    op.add_column("api_keys", sa.Column("period_start", time))
    op.add_column("api_keys", sa.Column("access", sa.Text, nullable=False, server_default="models"))
