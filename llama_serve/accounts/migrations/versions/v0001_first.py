"""Keys, charges and dialogs."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    time, is_active = sa.DateTime(timezone=True), sa.text("revoked_at IS NULL")
    op.create_table(
        "api_keys",
        sa.Column("id", sa.Integer, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("quota", sa.BigInteger),
        sa.Column("used", sa.BigInteger, nullable=False),
        sa.Column("max_requests", sa.Integer),
        sa.Column("created_at", time, nullable=False),
        sa.Column("revoked_at", time),
        sa.PrimaryKeyConstraint("id", name="pk_api_keys"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_api_keys_digest", "api_keys", ["digest"], unique=True)
    op.create_index(
        "ix_api_keys_name",
        "api_keys",
        ["name"],
        unique=True,
        sqlite_where=is_active,
        postgresql_where=is_active,
    )
    op.create_table(
        "charges",
        sa.Column("id", sa.Uuid, nullable=False),
        sa.Column("key_id", sa.Integer),
        sa.Column("started_at", time, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("route", sa.Text, nullable=False),
        sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
        sa.Column("completion_tokens", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_charges"),
        sa.ForeignKeyConstraint(["key_id"], ["api_keys.id"], name="fk_charges_key_id"),
    )
    op.create_index("ix_charges_key_id", "charges", ["key_id"])
    op.create_index("ix_charges_started_at", "charges", ["started_at"])
    op.create_table(
        "dialogs",
        sa.Column("charge_id", sa.Uuid, nullable=False),
        sa.Column("request", sa.Text, nullable=False),
        sa.Column("replies", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("charge_id", name="pk_dialogs"),
        sa.ForeignKeyConstraint(["charge_id"], ["charges.id"], name="fk_dialogs_charge_id"),
    )
