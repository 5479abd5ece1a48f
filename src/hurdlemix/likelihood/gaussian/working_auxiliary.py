"""The rows' log-likelihood as a function of the coefficients of predictors without latents, such as the dispersion."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from hurdlemix.arrays import Floats, Ints
from hurdlemix.likelihood.derivative_keys import list_derivative_keys, make_derivative_key
from hurdlemix.likelihood.gaussian.submodel import LatentSubmodel
from hurdlemix.optimize import Evaluation, LinearConstraints


@dataclass(frozen=True)
class WorkingAuxiliary:
    """An `optimize.Objective` of `linear_parameters[parameter_indices]`, with the latent predictors fixed at `mean`.

    It ignores their uncertainty, so it is accurate only if each latent variable has many rows.
    """

    submodel: LatentSubmodel
    linear_parameters: Floats
    parameter_indices: Ints
    mean: Floats  # (k, n)
    constraints: LinearConstraints
    has_exact_hessian = True
    noise_tolerance = 1e-8

    def linearize_constraints(self, theta: Floats) -> LinearConstraints:
        return self.constraints.linearize_at(theta)

    def evaluate_derivatives(self, theta: Floats, hessian: bool = True) -> Evaluation:
        parameters, indices = self.linear_parameters.copy(), self.parameter_indices
        parameters[indices] = theta
        total = Evaluation.allocate_zeros(len(parameters))
        for term, fixed in zip(self.submodel.terms, self.submodel.compute_fixed_predictors(parameters), strict=True):
            jet = term.compute_jet(term.select_vector(self.mean), fixed, list_derivative_keys(2, term.fixed_keys))
            constant = term.evaluate_constant(fixed, 2)
            jet = {key: term.apply_weights(values + constant.get(key, 0.0)) for key, values in jet.items()}
            slices = {key: self.submodel.fixed[key].parameter_slice for key in fixed}
            columns = {key: self.submodel.fixed[key].columns[:, term.rows] for key in fixed}
            total.value += float(jet[""].sum())
            for key in fixed:
                total.gradient[slices[key]] += columns[key] @ jet[key]
            for key, other in product(fixed, repeat=2):
                second = jet[make_derivative_key(key, other)]
                total.hessian[slices[key], slices[other]] += second * columns[key] @ columns[other].T
        return Evaluation(total.value, total.gradient[indices], total.hessian[np.ix_(indices, indices)])
