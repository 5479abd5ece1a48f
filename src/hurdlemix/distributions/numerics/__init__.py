"""Numerical tools that the families share: derivatives, tables and cancellation-free special functions."""
