"""The marginal log-likelihood of a design as a function of its parameters, with derivatives.

`layout` maps the parameter vector `theta` to the *linear parameters*: the coefficients and loadings, in which every
predictor is linear. `submodel` splits the model into submodels that share no parameter, and their rows into blocks.
`integrators` integrates the random effects out, and `marginal` applies the chain rule back to `theta`.

Within a submodel, the *inner* factor is the one with the most levels, a *group* is one of its levels, and the other
factors' effects are the *outer* effects. For row i of group g, each predictor is

    eta_i = fixed_i + inner_loadings_i . u_g + outer_loadings_i . v[outer_indices_i]

where the *latents* u_g are standard normal and v is the vector of outer effects.
"""
