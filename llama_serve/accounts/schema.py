"""The current tables. Any change here needs a new file in migrations/versions."""

from datetime import UTC, datetime

import sqlalchemy as sa


class UtcTime(sa.TypeDecorator[datetime]):
    """SQLite forgets a time's zone, and PostgreSQL answers in the session's."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC)


# With explicit names, a migration can find a constraint on either database.
metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
    }
)

# A revoked key stays, since its charges point to it.
keys = sa.Table(
    "api_keys",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("digest", sa.Text, nullable=False, index=True, unique=True),  # "sha256:HEX"
    sa.Column("quota", sa.BigInteger),  # tokens; null: no limit
    sa.Column("used", sa.BigInteger, nullable=False),  # tokens since the last reset or renewal
    sa.Column("max_requests", sa.Integer),  # at once; null: no limit
    sa.Column("created_at", UtcTime, nullable=False),
    sa.Column("revoked_at", UtcTime),
    sa.Column("weight", sa.Float, nullable=False, server_default="1"),  # of its fair share
    sa.Column("expires_at", UtcTime),
    sa.Column("models", sa.JSON(none_as_null=True)),  # a list of patterns; null: all
    sa.Column("requests_per_minute", sa.BigInteger),  # null: no limit
    sa.Column("tokens_per_minute", sa.BigInteger),  # null: no limit
    sa.Column("renews", sa.Text),  # the quota's period, "day" or "month"; null: never
    sa.Column("period_start", UtcTime),  # of the period that `used` counts
    sa.Column("access", sa.Text, nullable=False, server_default="models"),  # or "metrics"
    sqlite_autoincrement=True,  # or a new key would inherit the charges of one deleted by hand
)
is_active = keys.c.revoked_at.is_(None)
sa.Index(
    "ix_api_keys_name", keys.c.name, unique=True, sqlite_where=is_active, postgresql_where=is_active
)

# One row for each request, which grows while the request runs.
charges = sa.Table(
    "charges",
    metadata,
    sa.Column("id", sa.Uuid, primary_key=True),  # chosen by the server, so a write can be retried
    sa.Column("key_id", sa.Integer, sa.ForeignKey(keys.c.id), index=True),  # null: an --api_key
    sa.Column("started_at", UtcTime, nullable=False, index=True),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("route", sa.Text, nullable=False),
    sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
    sa.Column("completion_tokens", sa.BigInteger, nullable=False),
)

# Both texts are JSON in ASCII: PostgreSQL takes neither NUL nor half a surrogate pair unescaped.
dialogs = sa.Table(
    "dialogs",
    metadata,
    sa.Column("charge_id", sa.Uuid, sa.ForeignKey(charges.c.id), primary_key=True),
    sa.Column("request", sa.Text, nullable=False),
    sa.Column("replies", sa.Text, nullable=False),
)
