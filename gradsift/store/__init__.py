"""Stored runs: the schema, its migrations, a background writer and queries. The only SQL."""

from gradsift.store.edits import delete_run, save_trial
from gradsift.store.location import Database, Location, locate
from gradsift.store.queries import catalogue, list_runs, pick, read_run
from gradsift.store.writer.run_writer import Writer, run_name

__all__ = [
    "Database",
    "Location",
    "Writer",
    "catalogue",
    "delete_run",
    "list_runs",
    "locate",
    "pick",
    "read_run",
    "run_name",
    "save_trial",
]
