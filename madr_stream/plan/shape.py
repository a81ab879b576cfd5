"""The size of a problem, which is all that the planner knows of the data."""

from dataclasses import dataclass, replace

# Below this share of non-zeros, sparse products beat a dense matrix product.
DENSEST_SPARSE_LANDMARKS = 0.05


@dataclass(frozen=True)
class Shape:
    n_rows: int
    n_columns: int
    values_per_row: float  # that are stored
    row_bytes: float  # with the target and the weight
    sparse: bool = False
    n_shards: int = 0  # of a cluster; 0 if this process reads the rows
    n_landmarks: int = 0  # 0 if the features are the stored columns
    landmark_values: int = 0  # the non-zeros of CSR landmarks; 0 if they are dense
    needs_gram: bool = False  # the features' variances are not known, as for kernel values
    of_kernel: bool = False  # the features are a kernel's, whether computed or cached
    by_falkon: bool = False  # the landmarks stand in for a Gram matrix
    n_targets: int = 1  # that share the passes
    further_bytes: float = 0.0  # of `row_bytes`, for targets beyond the first
    overlapping: bool = False  # many features span the same functions, as the terms of splines do

    @property
    def n_features(self) -> int:
        return self.n_landmarks or self.n_columns

    @property
    def nbytes(self) -> float:
        return self.n_rows * self.row_bytes

    def with_landmarks(self, count: int) -> "Shape":
        count = min(count, self.n_rows)
        sparse = self.sparse and self.values_per_row <= DENSEST_SPARSE_LANDMARKS * self.n_columns
        values = round(sparse * count * self.values_per_row)
        return replace(self, n_landmarks=count, landmark_values=values, needs_gram=count > 0)

    def without_further_targets(self) -> "Shape":
        """For rows that are copied without them."""
        return replace(self, row_bytes=self.row_bytes - self.further_bytes, further_bytes=0.0)

    def of_kernel_values(self, whitened: bool) -> "Shape":
        """The shape of the cached kernel values."""
        size = self.n_landmarks
        further = 8 * (self.n_targets - 1)
        shape = Shape(self.n_rows, size, size, 8 * size + 16 + further, needs_gram=not whitened)
        return replace(shape, n_targets=self.n_targets, further_bytes=further)
