"""Pictures of a fit. Rows are counted into histograms as they stream by, so their number does not matter."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from ..data import Chunk, Dataset, Span
from ..data.chunk import Array
from ..errors import ParameterError, extra
from ..passes.jobs import MapReduceJob, NotFinite
from ..system.output import Path, open_output
from ..system.urls import located
from .model import Model

FORMATS = ("png", "svg", "pdf")
_SAMPLE_RUNS, _RUN_ROWS = 64, 128
INK, ACCENT = "#1f4e8c", "#d9480f"
_STYLE = {
    "text.parse_math": False,  # labels hold the user's names
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.edgecolor": "none",
}


def check_plot(path: Path) -> str:
    """The format of this picture, if it can be drawn."""
    path = located(path)
    format = os.path.splitext(path)[1][1:].lower()
    if format not in FORMATS:
        raise ParameterError(f"the plot {path} must end in .png, .svg or .pdf")
    if find_spec("matplotlib") is None:
        raise ImportError(f"plots need {extra('plot')}")
    return format


@contextmanager
def drawing(path: Path, title: str, panels: int = 1) -> Iterator[Any]:
    """Axes to draw on, one or an array of them."""
    with picture(path, title, 2 + 3.8 * panels, 4) as figure:
        yield figure.subplots(1, panels)


@contextmanager
def picture(path: Path, title: str, width: float, height: float) -> Iterator[Any]:
    """A figure of so many inches, which is saved when the block ends."""
    format = check_plot(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, height), layout="constrained")
        figure.suptitle(title)
        yield figure
        image = io.BytesIO()  # Matplotlib's PDF writer hides a failed write behind an error of its own
        figure.savefig(image, format=format, dpi=110)
        with open_output(path) as file:
            file.write(image.getbuffer())


def plot_gaps(model: Model, path: Path, title: str) -> None:
    tol = model.parameters["tol"]
    passes, gaps = np.array(model.summary.gaps).reshape(-1, 2).T
    exponents = np.log10(np.maximum(gaps, 1e-16))
    with drawing(path, title) as axes:
        axes.plot(passes, exponents, "o-" if len(gaps) < 60 else "-", color=INK, markersize=4)
        axes.axhline(np.log10(tol), color=ACCENT, linestyle="--", label=f"tol = {tol:g}")
        axes.set(xlabel="pass", ylabel="relative duality gap", xlim=(-0.2, model.summary.passes * 1.03 + 0.2))
        shown = [*exponents, np.log10(tol)]
        axes.set_ylim(np.floor(min(shown) - 0.1), np.ceil(max(shown) + 0.1))
        axes.locator_params(integer=True, min_n_ticks=1)
        axes.yaxis.set_major_formatter("1e{x:.0f}")
        axes.legend()


def plot_scores(
    labels: Sequence[str], means: Array, deviations: Array, score: str, path: Path, title: str
) -> None:
    """The best settings of a search, each with its mean score and the deviation among the folds."""
    best = np.argsort(-means, kind="stable")[:20]
    with drawing(path, f"{title}, the best {len(best)} of {len(means)} settings") as axes:
        axes.figure.set_figwidth(8)
        axes.errorbar(means[best], range(len(best)), xerr=deviations[best], fmt="o", color=INK, markersize=4)
        axes.axvline(means[best[0]], color=ACCENT, linestyle="--", linewidth=1)
        axes.set_yticks(range(len(best)), [labels[number] for number in best])
        axes.set(xlabel=f"held-out {score}, with its deviation", ylim=(len(best) - 0.5, -0.5))


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    bins: int

    @classmethod
    def around(cls, values: Array, bins: int) -> "_Axis":
        """With room for nearly all of these, so that a few wild ones do not squeeze the rest."""
        low, high = np.quantile(values if len(values) else [0], [0.002, 0.998])
        margin = max(0.2 * (high - low), 1e-9 * abs(high)) or 1.0
        return cls(low - margin, high + margin, bins)

    @property
    def edges(self) -> Array:
        return np.linspace(self.low, self.high, self.bins + 1)

    def place(self, values: Array) -> Array:
        """Bins from 1; what lies off the axis goes to the extra bin at either end."""
        scaled = (values - self.low) * (self.bins / (self.high - self.low)) + 1
        return scaled.clip(0, self.bins + 1).astype(np.intp)


class FitHistograms(MapReduceJob):
    """A job that sums, for each bin of the prediction, the weight by target and by residual, and the band."""

    def __init__(self, model: Model, target: _Axis, residual: _Axis):
        self.model, self.target, self.residual, self.row_cost = model, target, residual, model.row_cost + 40

    @classmethod
    def over(cls, model: Model, dataset: Dataset) -> "FitHistograms":
        """With axes that suit short runs of rows from all over the data."""
        spans = dataset.spans(dataset.resources.chunk_bytes, max(dataset.n_rows // _SAMPLE_RUNS, _RUN_ROWS))
        parts = []
        for start, stop in spans[:: max(len(spans) // _SAMPLE_RUNS, 1)]:
            chunk = dataset.read(span := Span(start, min(stop, start + _RUN_ROWS)))
            dataset.require_finite(chunk)
            try:
                parts.append(_columns(model, chunk)[:, chunk.row_weights() > 0])
            except NotFinite:  # an overflow, which the pass itself reports
                parts.append(np.empty((5, 0)))
            dataset.release(span)
        y, prediction, *residuals = np.concatenate(parts, axis=1)
        bins = int(np.clip(1.5 * dataset.n_rows ** (1 / 3), 40, 140))
        target = _Axis.around(np.append(y, prediction), bins)
        return cls(model, target, _Axis.around(np.ravel(residuals), bins))

    def start(self) -> tuple[Array, ...]:
        size = self.target.bins + 2
        return np.zeros((size, size)), np.zeros((size, size)), np.zeros((2, size))

    def add(self, sums: tuple[Array, ...], chunk: Chunk) -> None:
        for part in chunk.blocks(1 << 15):  # to keep the many temporaries small
            y, prediction, residual, *band = _columns(self.model, part)
            column, weights, size = self.target.place(prediction), part.row_weights(), len(sums[0])
            for grid, row in zip(sums, (self.target.place(y), self.residual.place(residual)), strict=False):
                grid += np.bincount(row * size + column, weights, size * size).reshape(size, size)
            sums[2][:] += [np.bincount(column, weights * side, size) for side in band]

    def plot(self, result: tuple[Array, ...], path: Path, title: str, target: str) -> None:
        by_target, by_residual, band_sums = result
        edges, weight = self.target.edges, by_target.sum(axis=0)[1:-1]
        band = band_sums[:, 1:-1] / np.where(weight > 0, weight, np.nan)
        shares = np.array([by_target, by_residual]) / by_target.sum()
        scale = max(min(shares[shares > 0].min(), shares.max() / 10), shares.max() / 1e4), shares.max()
        with drawing(path, title, 2) as (left, right):
            _shade(left, by_target, self.target, self.target, scale)
            left.plot(edges[[0, -1]], edges[[0, -1]], color=ACCENT, linewidth=1, label="exact")
            left.set(xlabel=f"predicted {target}", ylabel=f"actual {target}")
            image = _shade(right, by_residual, self.target, self.residual, scale)
            name = "tube" if self.model.band.half_gap.coef is None else "band (mean)"
            for side, label in zip(band, (name, None), strict=True):
                right.plot((edges[1:] + edges[:-1]) / 2, side, color=ACCENT, linewidth=1.2, label=label)
            right.axhline(0, color="0.3", linewidth=0.5)
            right.set(xlabel=f"predicted {target}", ylabel="residual (actual - predicted)")
            for axes in (left, right):
                axes.legend(loc="upper left")
            right.figure.colorbar(image, label="share of rows in a cell", format="{x:g}")


def _columns(model: Model, chunk: Chunk) -> Array:
    """Target, prediction, residual, and the band's ends less the prediction."""
    prediction, lower, upper = model.predict_chunk(replace(chunk, dropped=None), interval=True).T
    return np.array([chunk.y, prediction, chunk.y - prediction, lower - prediction, upper - prediction])


def _shade(axes: Any, grid: Array, across: _Axis, up: _Axis, scale: tuple[float, float]) -> Any:
    from matplotlib.colors import LinearSegmentedColormap, LogNorm

    if hidden := (grid[[0, -1]].sum() + grid[1:-1, [0, -1]].sum()) / grid.sum():
        axes.set_title(
            f"{100 * hidden:.2g}% of rows lie off these axes", loc="right", color="0.4", fontsize=8
        )
    colours = LinearSegmentedColormap.from_list("density", ["#d5e3f3", "#6fa3d6", INK, "#0b1f3a"])
    return axes.imshow(
        np.ma.masked_equal(grid[1:-1, 1:-1] / grid.sum(), 0),
        cmap=colours,
        norm=LogNorm(*scale),
        origin="lower",
        extent=(across.low, across.high, up.low, up.high),
        aspect="auto",
        interpolation="nearest",
    )
