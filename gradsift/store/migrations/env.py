"""Alembic's entry point. It runs inside the caller's transaction, so an upgrade is atomic."""

from alembic import context

from gradsift.store.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
