"""Summaries of a stored run: by layer, by kernel and by rank."""
