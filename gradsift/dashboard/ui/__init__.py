"""The parts that pages are built from: controls, widgets and links."""
