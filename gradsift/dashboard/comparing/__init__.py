"""The parts of the Compare page: which runs it opens on, their curves, and the stored trials."""
