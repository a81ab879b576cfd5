"""A bound on the objective's fall from a tangent, which uses the curvature of some rows Z.

For any duals u on those rows' squares, and the gradient g, the fall is at most

    (|g - Z'u|^2 + cost) / 2,    where cost = sum u^2 / (curvature * weights).

The least of these is g' (I + curvature * Z' diag(weights) Z)^-1 g / 2, but a rough u is as sound. So
`Falkon`, `HeavyColumns` and `SampledCurvature` each propose one from their own rows, in any precision.
"""

from ..data.chunk import Array


def best_multiple(gradient: Array, explained: Array, cost: float) -> tuple[Array, float]:
    """From Z'u and the cost of u, those of the multiple of u that gives the least bound."""
    share = float(gradient @ explained) / (float(explained @ explained) + cost or 1.0)
    return share * explained, share**2 * cost
