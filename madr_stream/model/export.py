"""Models as LIBLINEAR and LIBSVM files, with the scaling folded in."""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from .._core.decimal_text import format_rows
from ..data.chunk import Array
from ..data.source import listing
from ..errors import ParameterError
from ..features.kernels import Kernel
from ..system.output import Path, is_stream, open_output
from ..system.urls import Url, located
from .model import Model

# svm-scale prints six digits, so it centres a column whose mean lies more kernel lengths than this from 0.
FARTHEST_UNCENTRED = 10.0
MANY_VALUES = 10**8

Terms = Iterable[tuple[float, Array]]  # each support vector's coefficient, and its values


@dataclass(frozen=True)
class Exported:
    format: str  # "liblinear" or "libsvm"
    first_index: int  # of the data that the files expect
    range_file: str | None = None  # for `svm-scale -r`, through which the data must pass first


def export_model(
    model: Model, path: Path, format: str | None = None, inputs: Iterable[Path] = ()
) -> Exported:
    """Write the prediction function, and `path`.range if the data must first pass through svm-scale.

    Parameters
    ----------
    model : Model
    path : path-like
    format : {"liblinear", "libsvm"}, optional
        The default is "libsvm" for a kernel, and otherwise "liblinear".
    inputs : iterable of path-like
        Files that may not be replaced.

    Returns
    -------
    Exported
        How the files are to be used.
    """
    if model.splines:
        raise ParameterError("LIBLINEAR's and LIBSVM's formats cannot hold a spline model; export it as .sql")
    if encoder := model.schema.encoder:
        raise ParameterError(
            "LIBLINEAR's and LIBSVM's formats cannot hold how this model encodes the columns "
            f"{listing(encoder.not_plain(), 5)}; a linear model can be exported as .sql"
        )
    if model.link:
        raise ParameterError(
            "LIBLINEAR's and LIBSVM's formats cannot undo --log-target; export a linear model as .sql"
        )
    kernel, inputs, path = model.features.kernel, list(inputs), located(path)
    range_path = path.at(f"{path.path}.range") if isinstance(path, Url) else f"{path}.range"
    format = format or ("libsvm" if kernel else "liblinear")
    if kernel and format == "liblinear":
        raise ParameterError(f"LIBLINEAR's format cannot hold a model with the {kernel.name} kernel")
    kernel = kernel and _with_one_gamma(kernel)
    first = 0 if model.schema.zero_based and format == "libsvm" else 1
    coef, intercept = np.asarray(model.prediction.coef), model.prediction.intercept
    offsets = np.zeros(model.schema.n_features) if model.features.offsets is None else model.features.offsets
    ranges = _Ranges.needed(kernel, offsets) if kernel else None
    if ranges and is_stream(path):
        raise ParameterError(f"this model needs a range file beside it, so name an ordinary file, not {path}")
    with open_output(path, inputs) as file:
        if kernel:
            to_terms = _rbf_terms if kernel.name == "rbf" else _poly_terms
            header, terms = to_terms(kernel, coef, offsets, ranges)
            _write_libsvm(file, header, len(coef), terms, intercept, first)
        elif format == "libsvm":
            _write_libsvm(file, "linear", 1, [(1.0, coef)], intercept - coef @ offsets, first)
        else:
            _write_liblinear(file, coef, intercept - coef @ offsets)
        file.flush()  # before either file replaces an older one
        if ranges:
            with open_output(range_path, inputs) as range_file:
                ranges.write(range_file, first)
    if model.schema.zero_based and first:
        warnings.warn(
            "LIBLINEAR counts features from 1, and this model's data counts from 0: add 1 to each index, "
            "or export with --format libsvm",
            stacklevel=2,
        )
    if not ranges and os.path.exists(range_path):
        warnings.warn(f"{range_path} is from another model; do not use it with this one", stacklevel=2)
    return Exported(format, first, range_path if ranges else None)


def _with_one_gamma(kernel: Kernel) -> Kernel:
    """The same kernel as LIBSVM can hold it. The columns' widths join their scaling."""
    if kernel.name == "matern":
        raise ParameterError("LIBSVM's format has no Matern kernel; to export, train with --kernel rbf")
    if np.ndim(kernel.gamma) == 2:
        raise ParameterError(
            "LIBSVM's format cannot hold a full metric, as from --gamma learn-full; "
            "to export, train with --gamma learn"
        )
    if np.ndim(kernel.gamma) == 0:
        return kernel
    largest = float(np.max(kernel.gamma))
    return replace(kernel, gamma=largest, multiplier=kernel.multiplier * np.sqrt(kernel.gamma / largest))


@dataclass(frozen=True)
class _Ranges:
    """svm-scale's map, (x - start) * multiplier. Most starts are zero, which keeps rows sparse."""

    start: Array
    multiplier: Array

    @classmethod
    def needed(cls, kernel: Kernel, offsets: Array) -> "_Ranges | None":
        """A polynomial absorbs any scaling, but loses its digits to the likes of timestamps."""
        if not (np.ptp(kernel.multiplier) if kernel.name == "rbf" else (offsets * kernel.multiplier).any()):
            return None
        centre = kernel.centre + offsets
        far = np.abs(centre) * kernel.multiplier * kernel.gamma**0.5 > FARTHEST_UNCENTRED
        return cls(centre * far, kernel.multiplier)

    def write(self, file: BinaryIO, first: int) -> None:
        if first == 0 and self.start[0]:
            warnings.warn("svm-scale skips index 0 where a row omits it; write it in every row", stacklevel=3)
        # A column whose range is empty is left out.
        widths = np.divide(1, self.multiplier, out=np.zeros_like(self.multiplier), where=self.multiplier > 0)
        ends = enumerate(zip(self.start.tolist(), (self.start + widths).tolist(), strict=True), first)
        file.write(b"x\n0 1\n")
        file.writelines(b"%d %r %r\n" % (index, low, high) for index, (low, high) in ends)


def _rbf_terms(kernel: Kernel, coef: Array, offsets: Array, ranges: _Ranges | None) -> tuple[str, Terms]:
    if ranges is None:
        gamma, vectors = kernel.gamma * kernel.multiplier[0] ** 2, _landmarks(kernel, -offsets, 1.0)
    else:
        gamma, vectors = kernel.gamma, _landmarks(kernel, ranges.start - offsets, ranges.multiplier)
    return f"rbf\ngamma {float(gamma)!r}", zip(coef, vectors, strict=True)


def _poly_terms(kernel: Kernel, coef: Array, offsets: Array, ranges: _Ranges | None) -> tuple[str, Terms]:
    """A kernel value is (a.x + b)^degree, with a b of its own. LIBSVM has one b, so take b^degree out."""
    centre, slope = kernel.centre + offsets, kernel.gamma * kernel.multiplier**2
    if ranges:
        centre, slope = (centre - ranges.start) * ranges.multiplier, kernel.gamma * kernel.multiplier
    header = f"polynomial\ndegree {kernel.degree}\ngamma 1\ncoef0"
    vectors = zip(coef, _landmarks(kernel, kernel.centre, slope), strict=True)
    if not centre.any():
        return f"{header} {float(kernel.coef0)!r}", vectors
    if (count := len(coef) * np.count_nonzero(centre)) > MANY_VALUES:
        warnings.warn(f"centring makes the support vectors dense: writing {count:,} values", stacklevel=3)

    def term(weight: float, a: Array) -> tuple[float, Array]:
        b = kernel.coef0 - a @ centre or 1e-13
        return weight * b**kernel.degree, a / b

    return f"{header} 1", (term(*each) for each in vectors)


def _landmarks(kernel: Kernel, origin: Array, multiplier: Array | float) -> Iterator[Array]:
    """One dense vector at a time: (landmark - origin) * multiplier."""
    for number in range(kernel.landmarks.n_rows):
        mark, vector = kernel.landmarks.slice(number, number + 1), -origin
        vector[mark.indices if mark.sparse else slice(None)] += mark.values.ravel()
        vector *= multiplier
        yield vector


def _write_liblinear(file: BinaryIO, coef: Array, intercept: float) -> None:
    file.write(b"solver_type L2R_L1LOSS_SVR_DUAL\nnr_class 2\nnr_feature %d\nbias 1\nw\n" % len(coef))
    file.write(format_rows(np.append(coef, intercept)[:, None], b" "))


def _write_libsvm(
    file: BinaryIO, kernel: str, count: int, terms: Terms, intercept: float, first: int
) -> None:
    header = f"svm_type epsilon_svr\nkernel_type {kernel}\nnr_class 2\ntotal_sv {count}\n"
    file.write(f"{header}rho {-float(intercept)!r}\nSV\n".encode())
    for weight, vector in terms:
        columns = np.flatnonzero(vector != 0)
        head, *values = bytes(format_rows(np.append(weight, vector[columns])[None], b" ")).split()
        pairs = (b"%d:%s" % pair for pair in zip((columns + first).tolist(), values, strict=True))
        file.write(b" ".join([head, *pairs]) + b"\n")
