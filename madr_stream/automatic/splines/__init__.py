"""The knots, the terms and their scales for `kernel="spline"`, from a sample."""
