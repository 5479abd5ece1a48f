"""Numerical linear algebra and differentiation, independent of any statistical model."""
