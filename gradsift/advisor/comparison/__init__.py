"""Compares a policy's runs with their baseline and their control."""
