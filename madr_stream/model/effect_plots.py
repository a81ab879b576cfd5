"""Pictures of what a model does with its columns: their ranking, and a spline model's curves and pairs."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..data.chunk import Array
from ..data.encoding.encoder import FIRST_LEVEL
from ..system.output import Path
from .effect_labels import Labels, percent, short_number
from .effects import Axis, Effect, View, effects_of
from .importance import importances
from .model import Model
from .plots import ACCENT, INK, picture

MOST_PANELS, MOST_BARS, MOST_LEVELS = 60, 14, 14
LEAST_VIEW = 0.01  # of its effect's variance, for a further view to get a panel
_PANEL = 3.7, 2.9  # inches
_PALE, _GREY, _BLANK = "#d3dce8", "0.4", "#ebe8e0"
_UPRIGHT = {"key": 2, "weekday": 1, "gap": 1, "trend": -1}  # of a pair's axes, the higher goes down the side
_NO_GLYPHS = "the plot's font lacks some characters; name another as font.family in a matplotlibrc file"
_STEPS = 1, 2, 2.5, 5, 10  # between ticks


def plot_effects(
    model: Model, path: Path, title: str, names: Sequence[str], top: int, shown: Callable[[str], str] = str
) -> None:
    """The `top` effects, or for another kind of model its `top` columns. `shown` makes users' text safe."""
    labels = Labels(model, names, shown)
    with warnings.catch_warnings(record=True) as caught:
        if model.splines and (effects := [each for each in effects_of(model) if each.deviation][:top]):
            _plot_splines(effects, labels, path, title)
        else:
            _plot_columns(importances(model), min(top, MOST_PANELS), labels, path, title)
    # Matplotlib warns of each character, as its font lacks them.
    for message in dict.fromkeys(_NO_GLYPHS if "Glyph" in str(w.message) else str(w.message) for w in caught):
        warnings.warn(message, stacklevel=2)


def _plot_columns(shares: Array, top: int, labels: Labels, path: Path, title: str) -> None:
    order = np.argsort(-shares, kind="stable")[:top]
    heading = f"{labels.text(title, 30)}: the effects on {labels.target}"
    with picture(path, heading, 7, 1.3 + 0.27 * len(order)) as figure:
        axes, texts = figure.subplots(), [f"{share:.1%}" for share in shares[order]]
        _bars(axes, [labels.text(labels.names[j], 40) for j in order], shares[order], texts, INK)
        axes.set_xlabel("share of all columns' effects")


def _plot_splines(effects: Sequence[Effect], labels: Labels, path: Path, title: str) -> None:
    panels = []
    for effect in effects:
        views = sorted(effect.views, key=lambda view: -view.variance)
        panels += [
            (effect, v) for v in views[:4] if v is views[0] or v.variance > LEAST_VIEW * effect.variance
        ]
    count = 1 + min(len(panels), MOST_PANELS)
    across = min(count, 2 if count <= 4 else 3 if count in (5, 6, 9) else 4)
    down = math.ceil(count / across)
    heading = f"{labels.text(title, 30)}: how each column and pair changes {labels.target}"
    with picture(path, heading, _PANEL[0] * across, _PANEL[1] * down + 0.6) as figure:
        figure.supxlabel(
            "± is an effect's standard deviation. Grey bars, dots and shares show where the rows lie.",
            color=_GREY,
            fontsize=8,
        )
        first, *frames = figure.subfigures(down, across, squeeze=False, wspace=0.04, hspace=0.04).ravel()
        ranked = effects[:MOST_BARS]
        _bars(
            first.subplots(),
            [labels.columns(effect.columns, 26) for effect in ranked],
            np.array([effect.deviation for effect in ranked]),
            [labels.size(effect.deviation) for effect in ranked],
            [INK if len(effect.columns) == 1 else ACCENT for effect in ranked],
        )
        _heading(first, "The largest effects")
        for frame, (effect, view) in zip(frames, panels, strict=False):
            _panel(frame, effect, view, labels)


def _panel(frame: Any, effect: Effect, view: View, labels: Labels) -> None:
    axes, first = frame.subplots(), view.axes[0]
    if len(view.axes) == 2:
        variance = _pair(axes, view, labels)
    elif labels.part(first) == "key":
        variance = _levels(axes, view, labels)
    else:
        variance = _curve(axes, view, labels)
    _heading(frame, f"{labels.columns(effect.columns, 27)}  {labels.size(effect.deviation)}")
    note = f"this view holds {labels.size(variance**0.5)} of it" if variance < 0.7 * effect.variance else " "
    if effect.opposite:
        note = f"± is after what {labels.columns(effect.opposite, 22)} cancels"
    axes.set_title(note, color=_GREY, fontsize=7.5, loc="right", pad=3)


def _heading(frame: Any, text: str) -> None:
    frame.suptitle(text, fontsize=9, fontweight="bold")


def _bars(axes: Any, names: Sequence[str], sizes: Array, texts: Sequence[str], colours: Any) -> None:
    axes.bar_label(axes.barh(range(len(names)), sizes, 0.7, color=colours), texts, padding=3, fontsize=8)
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set(ylim=(max(len(names), 4) - 0.4, -0.6), xlim=(0, 1.35 * sizes.max()), xticks=[])
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(length=0)


def _curve(axes: Any, view: View, labels: Labels) -> float:
    """Each of these functions gives the variance that it has drawn."""
    (axis,), names = view.axes, labels.keys(view.axes[0], 3)
    cells = _places(names) if names else labels.cells(axis)
    (x, lows, highs), means, shares = cells.T, view.means[: len(cells)], view.shares[: len(cells)]
    is_discrete = bool((lows == highs).all())
    lows, highs = _ends(cells, axis.is_log).T
    where = axes.get_xaxis_transform()
    axes.bar(
        lows,
        0.2 * shares / shares.max(),
        (highs - lows) * (0.94 if len(x) <= 32 and is_discrete else 1),
        align="edge",
        color=_PALE,
        transform=where,
    )
    marker = "o" * (is_discrete and len(x) <= 32)
    axes.plot(
        x,
        np.where(shares, means, np.nan),
        f"{marker}-",
        color=INK,
        markersize=3.5,
        linewidth=1.6 if len(x) < 150 else 0.9,
    )
    axes.axhline(0, color=_GREY, linewidth=0.5)
    if axis.flag >= 0:
        label = f"missing ({100 * view.shares[-1]:.2g}%)"
        axes.axhline(view.means[-1], color=ACCENT, linestyle=":", linewidth=1.2)
        style = {"color": ACCENT, "fontsize": 7.5, "ha": "right", "textcoords": "offset points"}
        style["bbox"] = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
        axes.annotate(label, (1, view.means[-1]), (0, 3), xycoords=axes.get_yaxis_transform(), **style)
    low, high = min(view.means.min(), 0), max(view.means.max(), 0)
    if high > low:
        axes.set_ylim(low - 0.22 * (high - low), high + 0.08 * (high - low))
    _scale(axes, "x", axis, names, labels)
    _effect_scale(axes.yaxis, labels)
    return view.variance


def _levels(axes: Any, view: View, labels: Labels) -> float:
    """Those that move predictions most, counting their rows."""
    parts, (axis,) = view.shares * view.means**2, view.axes
    chosen = np.argsort(-parts, kind="stable")[:MOST_LEVELS]
    chosen = chosen[np.argsort(-view.means[chosen], kind="stable")]
    names, column, places = labels.keys(axis, 22), labels.column(axis), range(len(chosen))
    assert names and column
    means, shares = view.means[chosen], view.shares[chosen]
    axes.barh(places, means, 0.7, color=np.where(means > 0, INK, "#6fa3d6"))
    axes.axvline(0, color=_GREY, linewidth=0.5)
    axes.set_yticks(places, [names[k] for k in chosen], fontsize=8)
    for place, share in zip(places, shares, strict=True):
        where = {"transform": axes.get_yaxis_transform(), "va": "center"}
        axes.text(
            1.02, place, f"{100 * share:.2g}%" if share < 0.995 else "100%", color=_GREY, fontsize=7, **where
        )
    spare = max(5 - len(chosen), 0) / 2
    axes.set_ylim(len(chosen) - 0.4 + spare, -0.6 - spare)
    axes.tick_params("y", length=0)
    axes.spines["left"].set_visible(False)
    _effect_scale(axes.xaxis, labels)
    if (count := np.count_nonzero(axis.cells[chosen, 0] >= FIRST_LEVEL)) < len(column.levels):
        axes.set_ylabel(f"{count} of {len(column.levels):,} levels", color=_GREY, fontsize=8)
    return float(parts[chosen].sum())


def _pair(axes: Any, view: View, labels: Labels) -> float:
    """A cell with hardly any rows is blank, and so is the space between cells."""
    from matplotlib.colors import Normalize

    (across, up), means, shares = view.axes, view.means.T, view.shares.T
    if _UPRIGHT.get(labels.part(across), 0) > _UPRIGHT.get(labels.part(up), 0):
        across, up, means, shares = up, across, means.T, shares.T
    edges, centres = [], []
    for side, axis, name in ((1, across, "x"), (0, up, "y")):
        names = labels.keys(axis, 14 if side else 18)
        if names and labels.part(axis) == "key":  # alike levels side by side
            order = np.argsort(np.linalg.svd(np.moveaxis(means * shares**0.25, side, 0))[0][:, 0])
            names = [names[k] for k in order]
            means = means.take(order, side)
            shares = shares.take(order, side)
        cells = _places(names) if names else labels.cells(axis)
        ends = _ends(cells, axis.is_log)
        edges.append(ends.ravel())
        centres.append(np.sqrt(ends).prod(axis=1) if axis.is_log else (ends / 2).sum(axis=1))
        _scale(axes, name, axis, names, labels)
    colours = np.ma.array(np.zeros(2 * np.array(means.shape) - 1), mask=True)
    colours[::2, ::2] = np.ma.masked_where(shares == 0, means)
    reach = max(_quantile(np.abs(means), shares, 0.99), _quantile(np.abs(means), shares * means**2, 0.7)) or 1
    mesh = axes.pcolormesh(*edges, colours, cmap="RdBu_r", norm=Normalize(-reach, reach))
    areas = min(24, 5000 / max(means.shape) ** 2) * shares / shares.max()
    axes.scatter(*np.meshgrid(*centres), areas, "0.25", alpha=0.35, linewidths=0)
    xlim, ylim = (each[shares.any(side).repeat(2)][[0, -1]] for side, each in enumerate(edges))
    axes.set(facecolor=_BLANK, xlim=xlim, ylim=ylim)
    if labels.part(up) in ("weekday", "month"):
        axes.invert_yaxis()
    bar = axes.figure.colorbar(
        mesh, aspect=25, pad=0.02, extend="both" if np.abs(means).max() > reach else None
    )
    bar.outline.set_visible(False)
    _effect_scale(bar.ax.yaxis, labels)
    bar.set_label("")
    return view.variance


def _quantile(values: Array, weights: Array, share: float) -> float:
    order = np.argsort(values, axis=None)
    sums = np.cumsum(weights.take(order))
    return float(values.take(order[sums.searchsorted(share * sums[-1])]))


def _places(names: Sequence[str]) -> Array:
    return np.arange(len(names)).repeat(3).reshape(-1, 3)


def _ends(cells: Array, is_log: bool) -> Array:
    """A row for each cell. It reaches halfway to its neighbours, unless they are unusually far."""
    lows, highs = np.log(cells[:, 1:].T) if is_log else cells[:, 1:].T
    halves = (lows[1:] - highs[:-1]) / 2
    usual = np.median(halves) if len(halves) else 0.5
    margins = np.r_[usual, np.where(halves < 1.9 * usual, halves, usual), usual]
    ends = np.c_[lows - margins[:-1], highs + margins[1:]]
    return np.maximum.accumulate((np.exp(ends) if is_log else ends).ravel()).reshape(-1, 2)


def _scale(axes: Any, side: str, axis: Axis, names: Sequence[str] | None, labels: Labels) -> None:
    """Ticks and a label in a column's own units."""
    from matplotlib import dates, ticker

    ruler, cells = getattr(axes, f"{side}axis"), labels.cells(axis)
    ruler.set_label_text(labels.axis(axis, 40 if side == "x" else 28))
    ruler.set_tick_params(labelsize=8)
    if names:
        turned = side == "x" and sum(map(len, names)) > 24
        style = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"} if turned else {}
        ruler.set_ticks(range(len(names)), names, fontsize=7.5, **style)
    elif labels.part(axis) == "trend" and -700_000 < cells.min() <= cells.max() < 2_700_000:
        ruler.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=7))
        is_clock = -0.1 <= cells.min() <= cells.max() <= 1.1
        ruler.set_major_formatter(
            dates.DateFormatter("%H:%M") if is_clock else dates.ConciseDateFormatter(locator)
        )
        ruler.get_offset_text().set_fontsize(8)
    elif axis.is_log:
        axes.set(**{f"{side}scale": "log"})
        decades = np.log10(cells.max() / cells.min())
        ruler.set_major_locator(ticker.LogLocator(subs=(1, 3) if decades < 2.5 else (1,), numticks=6))
        ruler.set_major_formatter(lambda value, _: short_number(value, 3))
        ruler.set_minor_locator(ticker.NullLocator())
    else:
        is_whole = len(cells) <= 32 and bool((cells[:, 1:] % 1 == 0).all())
        ruler.set_major_locator(ticker.MaxNLocator("auto", integer=is_whole, steps=_STEPS))


def _effect_scale(ruler: Any, labels: Labels) -> None:
    """With a logarithmic target, effects are factors: percentages, on a logarithmic scale."""
    from matplotlib import ticker

    link = labels.model.link
    ticks = ticker.MaxNLocator(7 if ruler.axis_name == "y" else 4, steps=_STEPS)
    ruler.set_label_text(labels.target + (f" + {short_number(link.shift, 3)}" if link and link.shift else ""))
    ruler.set_tick_params(labelsize=8)
    if link is None:
        ruler.set_major_locator(ticks)
        ruler.set_major_formatter(lambda value, _: "+" * bool(value > 0) + short_number(value, 3))
        return
    low, high = ruler.get_view_interval()
    if high - low < 1:
        places = np.log1p([each for each in ticks.tick_values(*np.expm1([low, high])) if each > -1])
    elif high - low < 2 and ruler.axis_name == "y":
        places = np.log([0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4])
    else:
        step = np.log(2 if high - low < 5 else 10)
        places = step * ticker.MaxNLocator(4, integer=True).tick_values(low / step, high / step)
    places = places[(places >= low) & (places <= high)]
    ruler.set_ticks(places, list(map(percent, places)))
