# The loss of one row, for every model. With residual r and half-width g it is
#
#     weight * [curvature / 2 * r^2 + above * max(0, r - g) + below * max(0, -r - g)]
#
# Each hinge has a dual value: its cap times a share in [0, 1]. Here the share rises linearly as the
# margin crosses [-smoothing, smoothing], which is the slope of a Huber-smoothed hinge. The duals
# are feasible whatever the smoothing, so the bound stays valid. objective.py has the same in NumPy.

from .vector cimport clip, exclusive, larger, smaller

cdef struct Loss:
    double curvature, above, below, smoothing
    double y_centre, y_factor  # the scaling of the target
    double intercept, width  # added to the products with the coefficient vectors

cdef struct Totals:
    double residual, square  # sums of weight * r and weight * r^2
    double hinge  # with a negative width taken as zero
    double dual, dual_l1, linear  # sums of the duals: signed, unsigned, and times their margins
    double soft_dual, soft_l1, soft_linear  # the same, of cap * share * (1 - share)
    double least_width


cdef inline void score_rows(
    Loss loss, Py_ssize_t n, const double* y, const double* weights, exclusive residuals, exclusive widths,
    exclusive negative_gradients, exclusive dual_sizes, exclusive soft_duals, Totals* totals,
) noexcept nogil:
    """Turn products into residuals and widths in place, and give each row's derivatives.

    `negative_gradients` is -d loss / d prediction, and `dual_sizes` is -d loss / d width.
    """
    cdef Py_ssize_t i
    cdef double r, g, s, up, down, share_up, share_down, p, q, soft_p, soft_q
    cdef double residual = 0, square = 0, hinge = 0, dual = 0, dual_l1 = 0, linear = 0
    cdef double soft_dual = 0, soft_l1 = 0, soft_linear = 0
    cdef double steepness = 0.5 / loss.smoothing
    cdef double zero = 0 * loss.y_factor, one = zero + 1  # only variable limits compile to min and max
    for i in range(n):
        r = (y[i] - loss.y_centre) * loss.y_factor - residuals[i] - loss.intercept
        g, s = widths[i] + loss.width, weights[i]
        up, down = r - g, -r - g
        share_up = clip(0.5 + up * steepness, zero, one)
        share_down = clip(0.5 + down * steepness, zero, one)
        p, q = s * loss.above * share_up, s * loss.below * share_down
        soft_p, soft_q = p * (1 - share_up), q * (1 - share_down)
        residuals[i], widths[i] = r, g
        negative_gradients[i] = loss.curvature * s * r + p - q
        dual_sizes[i], soft_duals[i] = p + q, soft_p - soft_q
        residual += s * r
        square += s * r * r
        hinge += s * loss.above * larger(smaller(up, r), zero)
        hinge += s * loss.below * larger(smaller(down, -r), zero)
        dual += p - q
        dual_l1 += p + q
        linear += p * up + q * down
        soft_dual += soft_p - soft_q
        soft_l1 += soft_p + soft_q
        soft_linear += soft_p * up + soft_q * down
    totals.residual += residual
    totals.square += square
    totals.hinge += hinge
    totals.dual += dual
    totals.dual_l1 += dual_l1
    totals.linear += linear
    totals.soft_dual += soft_dual
    totals.soft_l1 += soft_l1
    totals.soft_linear += soft_linear


cdef inline void score_squares(Loss loss, Py_ssize_t n, const double* y, const double* weights,
                               const double* products, exclusive negative_gradients,
                               Totals* totals) noexcept nogil:
    """What is left of `score_rows` for a loss without hinges."""
    cdef Py_ssize_t i
    cdef double r, residual = 0, square = 0
    for i in range(n):
        r = (y[i] - loss.y_centre) * loss.y_factor - products[i] - loss.intercept
        negative_gradients[i] = loss.curvature * weights[i] * r
        residual += weights[i] * r
        square += weights[i] * r * r
    totals.residual += residual
    totals.square += square
