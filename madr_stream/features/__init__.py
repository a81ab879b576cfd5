"""Scaling, kernels and landmarks: from stored rows to the features that the solvers see."""
