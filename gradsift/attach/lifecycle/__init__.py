"""A run from start to end: opening it, recording its steps, and closing it."""
