"""Saved fits: the file, its schema, and the migration of earlier formats."""
