"""Starts and supervises every role on one machine."""
