"""Latent Gaussian effects: grouping factors, and the processes of structured terms (see `process`)."""

from hurdlemix.latent.iid import IidTerm

__all__ = ["IidTerm"]
