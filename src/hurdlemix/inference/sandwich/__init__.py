"""The cluster-robust or design-based covariance of a fit, and its small-sample correction."""
