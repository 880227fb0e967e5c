"""Class posteriors from a model's probabilities, fitted on the holdout."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy
from scipy.linalg import solve

from airflow_labelshift.stats.arrays import Floats, Indices, blocks, normalise_rows, rough_precision
from airflow_labelshift.stats.losses import SMALLEST_PROBABILITY
from airflow_labelshift.stats.sample import ScoreSample, thin

# Turns n x k probabilities into f x n x k terms of the logits.
Basis = Callable[[Floats], Floats]

_FIT_CELLS = 1_000_000
_FIT_ROWS_PER_CLASS = 8
_MAX_STEPS = 60
# With many classes, a whole Newton step from flat scores overshoots so far that it takes dozens to come back.
_FIRST_SLOPE, _LONGEST_STEP = 0.5, 3.0
# By the size of a float. Products of two posteriors stay above the subnormal numbers, which are slow.
_LOGIT_FLOORS = {4: -40.0, 8: -200.0}
# A prior worth about one row. Without it an absent class, or a few confident errors, send a bias far out.
RIDGE = 1.0


def flexible_basis(scores: Floats) -> Floats:
    """Return logarithms of the scores with several floors, which fit under- and overconfident models."""
    # Logarithms are three times as fast in single precision, which is all that a stored sample keeps.
    terms = np.empty((4, *scores.shape), np.float64 if scores.shape[1] == 2 else np.float32)
    np.add(scores, 1e-30, out=terms[0])
    np.add(terms[0], 1e-6, out=terms[1])
    np.add(terms[0], 1e-2, out=terms[2])
    np.subtract(1 + 1e-4, scores, out=terms[3])
    np.log(terms, out=terms)
    terms *= np.array([0.1, 0.5, 1.0, -0.5], terms.dtype)[:, None, None]
    return terms


def temperature_basis(scores: Floats) -> Floats:
    """Return the log scores. With a bias per class, that gives bias-corrected temperature scaling."""
    return np.log(scores + 1e-30)[None]


@dataclass(frozen=True, eq=False)
class Calibration:
    """A fitted calibration: a class's logit is its bias, plus `slopes` times the `basis` of its score."""

    basis: Basis
    slopes: Floats
    biases: Floats

    def posteriors(self, scores: Floats) -> Floats:
        """Class probabilities at the class shares of the rows that were fitted."""
        result = np.empty(scores.shape)
        for block in blocks(*scores.shape):
            _softmax(self.basis(scores[block]), self.slopes, self.biases, out=result[block])
        return result


def fit_calibration(
    scores: Floats, labels: Indices, *, basis: Basis = flexible_basis, penalty: float = 1.0
) -> Calibration:
    """Minimise summed log-loss plus `penalty * |slopes|^2 / 2`, by Newton's method."""
    k = scores.shape[1]
    sample = ScoreSample(scores, labels, np.ones(len(labels)))
    size = max(_FIT_CELLS // max(k, 10), _FIT_ROWS_PER_CLASS * k)
    if len(sample) > size:
        sample = thin(sample, size)
    terms: Floats = np.asarray(basis(sample.scores), rough_precision(k))
    f = len(terms)
    # The biases' tiny penalty only fixes their common level.
    ridge = np.concatenate([np.full(f, penalty), np.full(k, 1e-6)])
    class_rows = np.bincount(labels, minlength=k)
    log_shares = np.log(class_rows)
    theta = np.concatenate([np.full(f, _FIRST_SLOPE), log_shares - log_shares.mean()])

    def evaluate(theta: Floats) -> tuple[float, Floats]:
        fitted = _softmax(terms, theta[:f], theta[f:], out=np.empty_like(terms[0]))
        loss = -sample.weights @ np.log(fitted[np.arange(len(sample)), sample.predicted])
        return float(loss + ridge @ theta**2 / 2), fitted

    # Where the loss is flat, as for a class without errors, rounding alone would make long steps.
    rounding = 10 * np.finfo(terms.dtype).eps
    damping = ridge + rounding * np.append(np.zeros(f), class_rows)
    loss, fitted = evaluate(theta)
    for _ in range(_MAX_STEPS):
        gradient, hessian = _derivatives(terms, fitted, sample)
        gradient += ridge * theta
        step = solve(hessian + np.diag(damping), gradient, assume_a="sym", check_finite=False)
        is_near = gradient @ step < 1e-4  # Then one more step is as good as exact.
        step *= _LONGEST_STEP / max(np.abs(step).max(), _LONGEST_STEP)
        if is_near:
            theta = theta - step
            break
        for _ in range(40):
            trial, fitted = evaluate(theta - step)
            if trial <= loss * (1 + rounding):
                break
            step /= 2
        else:
            break
        theta, loss = theta - step, trial
    return Calibration(basis, theta[:f], theta[f:])


def fit_offset(scores: Floats, labels: Indices, weights: Floats, *, rows: float) -> Floats:
    """Return one factor per class on the odds, at which the mean scores match the shares of the labels.

    The weights sum to 1, and are worth `rows` independent ones.
    """
    shares = np.bincount(labels, weights, scores.shape[1]).astype(float)
    return fit_factors(scores, weights, shares, rows=rows)


def fit_factors(scores: Floats, weights: Floats, shares: Floats, *, rows: float) -> Floats:
    """Return one factor per class on the odds, at which the weighted mean of the scores is `shares`."""
    ridge = RIDGE / rows
    floored, k = np.maximum(scores, SMALLEST_PROBABILITY), scores.shape[1]

    def loss(bias: Floats) -> tuple[float, Floats]:
        totals = floored @ np.exp(bias)
        slope = np.exp(bias) * ((weights / totals) @ floored) - shares + ridge * bias
        return weights @ np.log(totals) - shares @ bias + ridge * bias @ bias / 2, slope

    options = {"ftol": 1e-13, "gtol": 1e-9}
    bias = scipy.optimize.minimize(
        loss, np.zeros(k), jac=True, method="L-BFGS-B", bounds=[(-12, 12)] * k, options=options
    ).x
    return np.asarray(np.exp(bias - bias.mean()))


def _softmax(terms: Floats, slopes: Floats, biases: Floats, *, out: Floats) -> Floats:
    logits = (slopes.astype(terms.dtype) @ terms.reshape(len(terms), -1)).reshape(terms.shape[1:])
    logits += biases.astype(terms.dtype)
    # The maximum of short rows is faster in column order, by several percent of a whole estimate.
    logits -= (np.asfortranarray(logits) if len(biases) < 32 else logits).max(axis=1, keepdims=True)
    return normalise_rows(np.exp(np.maximum(logits, _LOGIT_FLOORS[terms.itemsize], out=logits), out=out))


def _derivatives(terms: Floats, fitted: Floats, sample: ScoreSample) -> tuple[Floats, Floats]:
    f, _, k = terms.shape
    gradient, hessian = np.zeros(f + k), np.zeros((f + k, f + k))
    for block in blocks(*fitted.shape):
        p, labels = fitted[block], sample.predicted[block]
        weights = sample.weights[block].astype(fitted.dtype)
        part, totals = terms[:, block], weights @ p
        weighted = part * p
        means = np.einsum("fnk->fn", weighted)
        gradient[:f] += (means - part[:, np.arange(len(p)), labels]) @ weights
        gradient[f:] += totals - np.bincount(labels, weights, k)
        hessian[:f, f:] += weights @ weighted - (means * weights) @ p
        weighted *= weights[:, None]
        hessian[:f, :f] += weighted.reshape(f, -1) @ part.reshape(f, -1).T - (means * weights) @ means.T
        scaled = p * np.sqrt(weights)[:, None]
        hessian[f:, f:] += np.diag(totals) - scaled.T @ scaled
    hessian[f:, :f] = hessian[:f, f:].T
    return gradient, hessian
