"""The objectives, and their optima from a general convex solver.

Slow, small and independent of the product: the right answers for tests. Needs cvxpy.
Every function takes the problem as stated, which is the product's `scale="none"`.
"""

import cvxpy as cp
import numpy as np


def best_epsilon(residuals, nu, weights):
    """The tube half-width that minimises the objective for these residuals."""
    size = np.abs(residuals)
    order = np.argsort(-size)
    outside = np.searchsorted(np.cumsum(weights[order]), nu * weights.sum(), side="right")
    return size[order[outside]] if nu < 1 and outside < len(size) else 0.0


def madr_objective(X, y, coef, intercept, *, C, lambda1, lambda2, nu=0.5, epsilon=None, weights=None):
    s = np.ones(len(y)) if weights is None else np.asarray(weights, float)
    coef = np.asarray(coef, float)
    r = y - X @ coef - intercept
    tube_cost = 0.0
    if epsilon is None:
        epsilon = best_epsilon(r, nu, s)
        tube_cost = nu * epsilon
    spread = (r - np.average(r, weights=s)) ** 2
    hinge = np.maximum(np.abs(r) - epsilon, 0)
    loss = 2 * lambda1 * spread + lambda2 * r**2 + C * (tube_cost + hinge)
    return 0.5 * (coef @ coef + intercept**2) + s @ loss


def madr_optimum(X, y, *, C, lambda1, lambda2, nu=0.5, epsilon=None, weights=None):
    """Return (coef, intercept, objective)."""
    s = np.ones(len(y)) if weights is None else np.asarray(weights, float)
    v, f = _linear_function(X)
    r = y - f
    mean = cp.Variable()
    width = cp.Variable(nonneg=True) if epsilon is None else epsilon
    tube_cost = nu * s.sum() * width if epsilon is None else 0
    squares = (2 * lambda1 + lambda2) * (s @ cp.square(r - mean)) + lambda2 * s.sum() * cp.square(mean)
    cost = 0.5 * cp.sum_squares(v) + squares + C * (tube_cost + s @ cp.pos(cp.abs(r) - width))
    value = _minimise(cost, [mean == s @ r / s.sum()])
    return v.value[:-1], v.value[-1], value


def tsvr_optimum(X, y, *, C, lambda2, epsilon):
    """Return the lower and the upper function of epsilon-TSVR, each as [coef..., intercept]."""
    sides = []
    for sign in (1, -1):
        v, f = _linear_function(X)
        r = sign * (y - f)
        _minimise(0.5 * cp.sum_squares(v) + lambda2 * cp.sum_squares(r) + C * cp.sum(cp.pos(-r - epsilon)))
        sides.append(v.value)
    return sides


def tpisvr_optimum(X, y, *, C, nu):
    """Return the lower and the upper function of TPISVR."""
    sides = []
    for sign in (1, -1):
        v, f = _linear_function(X)
        r = sign * (y - f)
        _minimise(0.5 * cp.sum_squares(v) + C * cp.sum(nu / 2 * r + cp.pos(-r)))
        sides.append(v.value)
    return sides


def pinsvr_optimum(X, y, *, C, lambda2, width_penalty):
    """Return (proximal function, width function) for the lower and the upper side of PINSVR."""
    sides = []
    for sign in (1, -1):
        (v, f), (t, g) = _linear_function(X), _linear_function(X)
        r = sign * (y - f)
        norms = 0.5 * (cp.sum_squares(v) + width_penalty * cp.sum_squares(t))
        _minimise(norms + lambda2 * cp.sum_squares(r) + C * cp.sum(cp.pos(-r - g)), [g >= 0])
        sides.append((v.value, t.value))
    return sides


def _linear_function(X):
    v = cp.Variable(X.shape[1] + 1)
    return v, X @ v[:-1] + v[-1]


def _minimise(cost, constraints=()):
    problem = cp.Problem(cp.Minimize(cost), list(constraints))
    problem.solve(solver=cp.CLARABEL)
    if problem.status not in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
        raise RuntimeError(f"the reference solver ended with status {problem.status}")
    return problem.value
