"""Estimation of models with structured terms or smooths. It is imported on first use, since it loads `scipy.linalg`."""
