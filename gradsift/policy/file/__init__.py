"""Reads and writes policy files, and reports what is wrong with one."""
