"""Stored runs: the schema, its migrations, a background writer and queries. The only SQL."""

from gradsift.store.database import Location, locate
from gradsift.store.reader import delete_run, list_runs, read_run
from gradsift.store.writer import Writer, save_trial

__all__ = ["Location", "Writer", "delete_run", "list_runs", "locate", "read_run", "save_trial"]
