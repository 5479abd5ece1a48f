"""Threads, worker processes, progress displays and output files."""
