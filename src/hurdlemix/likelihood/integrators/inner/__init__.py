"""Integration over the inner factor: one low-dimensional integral for each group, vectorised over a block."""
