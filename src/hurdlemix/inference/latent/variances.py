"""The rows of `variance_components` for structured terms and smooths."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import special

from hurdlemix.arrays import Floats
from hurdlemix.design.types import Spec
from hurdlemix.inference.fitted import Fitted
from hurdlemix.likelihood.process_layout import decode_parameters

_MIN_SD = 1e-4  # in units of the linear predictor; below it a loading counts as 0


def list_structured_records(fit: Fitted, level: float, corrected: bool) -> Iterator[tuple[Any, ...]]:
    """Yield group, kind, term, estimate, standard error, both limits and effect."""
    for key, (group, labels) in _list_labels(fit.spec).items():
        term = _Term(fit, key, level, corrected)
        for index, label in enumerate(labels):
            yield group, "sd", label, *term.estimate_sd(index), label
        if len(labels) == 2 and term.layout.pattern[1, 0]:
            pair = ", ".join(labels)
            if term.layout.pattern.shape[1] == 1:
                yield group, "loading", fit.spec.structured[key].effect, *term.estimate_ratio(), pair
            else:
                yield group, "correlation", pair, *term.estimate_correlation(), pair
        for latent_index, indices in enumerate(term.layout.parameter_indices):
            for name, index in zip(term.layout.parameter_names, indices, strict=True):
                numbers = term.estimate_parameter(name, latent_index, index)
                if name == "rho" and fit.spec.structured[key].kind == "car":
                    numbers = np.maximum(numbers, 0.0).tolist()
                yield group, name, labels[latent_index], *numbers, labels[latent_index]


def _list_labels(spec: Spec) -> dict[str, tuple[str, list[str]]]:
    """Return, by key, each term as written and the labels of its effects."""
    labels = {key: (key, [f"{part}:{term.effect}" for part in term.parts]) for key, term in spec.structured.items()}
    return labels | {key: (smooth.term, [key]) for key, smooth in spec.smooths.items()}


class _Term:
    """Each method returns an estimate, its standard error and its confidence limits."""

    def __init__(self, fit: Fitted, key: str, level: float, corrected: bool) -> None:
        self.fit, self.level, self.corrected = fit, level, corrected
        self.layout, self.loadings = fit.estimate.layout.structured[key], fit.estimate.values.structured[key].loadings
        self.sds = np.linalg.norm(self.loadings, axis=1)
        self.is_zero = self.sds * self.layout.scale < _MIN_SD

    def estimate_sd(self, effect_index: int) -> list[float]:
        """The upper limit is Wald's for asinh(sd / margin), which is finite at 0, and the lower Wald's for log(sd).

        The lower limit is 0 unless the variance, given the other parameters, differs from 0 by Wald's test.
        """
        sd, derivatives = self.sds[effect_index], np.zeros(self.loadings.shape)
        if self.is_zero[effect_index]:
            derivatives[effect_index, np.flatnonzero(self.layout.pattern[effect_index])[-1]] = 1
        else:
            derivatives[effect_index] = self.loadings[effect_index] / sd
        gradient = self._make_gradient(derivatives)
        error, margin = self._compute_error(gradient)
        high = margin * np.sinh(np.arcsinh(sd / margin) + margin / np.hypot(sd, margin))
        variances = slice(self.fit.estimate.layout.fixed_size, None)
        information = np.linalg.pinv(self.fit.estimate.theta_covariance[variances, variances], hermitian=True)
        direction = gradient[0, variances] * self.layout.scale**2  # changes the SD by 1
        statistic = sd / 2 * np.sqrt(max(direction @ information @ direction, 0))
        is_positive = statistic > special.ndtri((1 + self.level) / 2) or np.isnan(margin)
        return [sd, error, sd * np.exp(-margin / sd) if is_positive else 0.0, high]

    def estimate_ratio(self) -> list[float]:
        """Of the occurrence loading to the count loading, for a shared process."""
        if self.is_zero[0]:
            return [np.nan] * 4
        count, occurrence = self.loadings[:, 0]
        ratio = occurrence / count
        error, margin = self._compute_error(self._make_gradient(np.array([[-ratio], [1]]) / count))
        return [ratio, error, ratio - margin, ratio + margin]

    def estimate_correlation(self) -> list[float]:
        """The correlation is the sine of the occurrence loadings' angle, whose interval is valid at -1 and 1."""
        if self.is_zero.any():
            return [np.nan, np.nan, -1.0, 1.0]
        sign, (common, specific) = np.sign(self.loadings[0, 0]), self.loadings[1]
        angle = np.arctan2(sign * common, abs(specific))
        derivatives = np.array([[0, 0], [specific, -common]]) / self.sds[1] ** 2
        error, margin = self._compute_error(self._make_gradient(derivatives))
        limits = np.sin(np.clip([angle - margin, angle + margin], -np.pi / 2, np.pi / 2))
        is_perfect = np.cos(angle) < 1e-2
        return [np.sin(angle), 1 - np.cos(min(error, np.pi / 2)) if is_perfect else error * np.cos(angle), *limits]

    def estimate_parameter(self, name: str, latent_index: int, theta_index: int) -> list[float]:
        """The interval is symmetric in log(range) or atanh(rho). A process with no loading has neither."""
        if np.abs(self.loadings[:, latent_index]).max() * self.layout.scale < _MIN_SD:
            return [np.nan] * 4
        theta = self.fit.estimate.theta
        (value,), (slope,) = decode_parameters((name,), theta[[theta_index]])
        error, margin = self._compute_error(np.eye(len(theta))[[theta_index]])
        if not error > 0:
            return [value, np.nan, np.nan, np.nan]
        limits = decode_parameters((name,), theta[theta_index] + np.array([[-margin], [margin]]))[0]
        return [value, error * slope, *limits[:, 0]]

    def _make_gradient(self, derivatives: Floats) -> Floats:
        gradient = np.zeros((1, len(self.fit.estimate.theta)))
        gradient[0, self.layout.loading_indices] = derivatives[self.layout.pattern] / self.layout.scale
        return gradient

    def _compute_error(self, gradient: Floats) -> tuple[float, float]:
        variance = self.fit.compute_sampling_variance(gradient, self.corrected)
        return variance.std_error.item(), variance.compute_margin(self.level).item()
