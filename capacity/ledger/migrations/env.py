"""Alembic's entry point. `upkeep` hands in the connection, and commits it."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
