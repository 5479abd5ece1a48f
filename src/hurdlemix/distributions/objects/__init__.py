"""Distributions as objects with fixed parameters, for use without a model."""
