"""Tells the passes of the user's loop apart, and lets the mechanisms act on them."""
