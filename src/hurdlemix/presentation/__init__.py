"""Summaries, plots and reports of a fit."""
