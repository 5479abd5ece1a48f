"""The latent Gaussian model behind structured terms and smooths, and its posterior given Gaussian sites.

The k *latent predictors* of n rows are `eta = fixed + A x + e + Z' z`. The nodes x have the sparse precision Q, e is
interpolation noise that is independent between rows, and z holds the few coefficients of dense columns. Their
covariance `C` is never formed. A *site* replaces a row's likelihood by `exp(shift' eta - eta' T eta / 2)`, and then

    posterior covariance of eta = inverse(inverse(C) + T),    R = inverse(C + inverse(T)).

Stacks of vectors over the predictors have shape (k, vector_count, n), and per-row matrices have shape (k, k, n).
"""
