"""The private APIs by which a policy changes a backward pass."""
