"""Extra backward passes, on a few steps, that measure Highway-BP."""
