"""Plumbing that every role uses: logs, processes, signals, devices, and users' files of code."""
