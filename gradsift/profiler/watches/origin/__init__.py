"""Finds where a NaN or an infinity was made, once a pass has shown one."""
