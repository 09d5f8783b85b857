"""Times the layers of a compiled model, in an extra eager pass that leaves no trace."""
