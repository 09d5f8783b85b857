"""Writes a run from a background thread, so that training never waits for the database."""
