"""Predictions from a model with structured terms or smooths, whose effects are one latent Gaussian vector."""
