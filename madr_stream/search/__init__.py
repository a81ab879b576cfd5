"""Cross-validated search: the folds, the grid, and the fits that share their passes."""
