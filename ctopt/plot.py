"""Draw trajectories and studies. Each function takes `ax=None` and returns the axes.

Where several things can be drawn, pass one, a list, or a dictionary by label.
"""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ._derive.derive import time_between_iterates
from ._method.method import Method
from ._method.stability import LATE, ROUNDING, mode_radii
from ._run.trajectory import Trajectory
from ._study.compare import Comparison
from ._study.reference import as_matrix

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["comparison", "convergence", "history", "paths", "stability"]

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
_MARKERS = "osD^vP*X"
_SERIES = "ctopt-series"


def _axes(ax: "Axes | None") -> "Axes":
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(5.2, 3.8), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _labelled(items: Any) -> list[tuple[str, Any]]:
    if isinstance(items, Mapping):
        return [(str(label), item) for label, item in items.items()]
    items = items if isinstance(items, list | tuple) else [items]
    return [(x.solver if isinstance(x, Trajectory) else x.label, x) for x in items]


def _series(ax: "Axes") -> list[Any]:
    return [line for line in ax.lines if line.get_gid() == _SERIES]


def _draw(ax: "Axes", x: Any, y: Any, label: str, **style: Any) -> str:
    laps, index = divmod(len(_series(ax)), len(_COLOURS))
    style = {"linestyle": "--" if laps else "-", "linewidth": 1.4} | style
    ax.plot(x, y, color=_COLOURS[index], label=label, gid=_SERIES, **style)
    return _COLOURS[index]


def _legend(ax: "Axes", **options: Any) -> "Axes":
    """Labels stay text: a `$` starts no formula, and a leading `_` hides nothing."""
    handles = list(dict.fromkeys([*_series(ax), *ax.get_legend_handles_labels()[0]]))
    legend = ax.legend(handles, ["-"] * len(handles), fontsize="small", **options)
    legend.get_frame().set(linewidth=0, alpha=0.85)
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), parse_math=False)
    return ax


def _choose(name: str, choice: str, options: Mapping[str, Any]) -> Any:
    if choice not in options:
        raise ValueError(f"`{name}` must be one of {list(options)}, not {choice!r}.")
    return options[choice]


def _runs(trajectories: Any) -> list[tuple[str, Trajectory]]:
    runs = _labelled(trajectories)
    if not runs or any(run.ts.ndim != 1 for _, run in runs):
        raise ValueError(
            "Give one run or more, unbatched. `jax.tree.map(lambda x: x[i], runs)` "
            "takes member i of a batch."
        )
    return runs


def paths(trajectories: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Paths over the objective's contours, or over a game's streamlines.

    Past two dimensions it draws the plane that the paths spread over most, through
    the first path's end.
    """
    runs = _runs(trajectories)
    problem, flow = runs[0][1]._bound.problem, runs[0][1]._bound.flow
    origin, unravel = ravel_pytree(flow.position(runs[0][1]._last))
    if origin.size < 2:
        raise ValueError("A path needs two dimensions. For one, use `plot.history`.")
    points = [as_matrix(run._bound.flow.position(run._states())) for _, run in runs]
    points = [p[np.isfinite(p).all(axis=1)] for p in points]
    ax, names = _axes(ax), ("$w_1$", "$w_2$")
    if origin.size == 2:
        origin, basis = np.zeros(2), np.eye(2)
    else:
        origin, names = (
            points[0][-1],
            ("first principal direction", "second principal direction"),
        )
        spread = np.vstack([*points, origin]) - origin
        basis = np.linalg.svd(spread, full_matrices=False)[2][:2]
    points = [(p - origin) @ basis.T for p in points]
    # A run that diverged would shrink the others to a dot.
    framed = np.vstack(
        [p if run.ok else p[:10] for p, (_, run) in zip(points, runs, strict=True)]
    )
    low, high = framed.min(axis=0), framed.max(axis=0)
    margin = 0.12 * np.maximum(high - low, 0.2 * (high - low).max() or 1)
    xs, ys = np.linspace(low - margin, high + margin, 90).T
    grid = jnp.asarray(np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2))
    at = lambda p: (origin + p @ basis).astype(runs[0][1].ts.dtype)
    if problem.is_objective:
        heights = jax.lax.map(
            lambda p: problem.value(unravel(at(p))), grid, batch_size=90
        )
        heights = np.asarray(heights).reshape(90, 90)
        levels = np.unique(np.nanquantile(heights, np.linspace(0.06, 0.99, 13) ** 2))
        ax.contour(
            xs, ys, heights, levels, colors="0.78", linewidths=0.6, linestyles="-"
        )
    else:
        arrow = lambda p: -basis @ ravel_pytree(problem.gradient(unravel(at(p))))[0]
        u, v = np.asarray(jax.lax.map(arrow, grid, batch_size=90)).T.reshape(2, 90, 90)
        ax.streamplot(xs, ys, u, v, color="0.82", linewidth=0.6, density=0.7, zorder=1)
    for (label, _), p in zip(runs, points, strict=True):
        colour = _draw(ax, p[:, 0], p[:, 1], label)
        ax.plot(*p[-1], "o", color=colour, markersize=4)
        ax.plot(*p[0], "o", color="black", markerfacecolor="white", markersize=5)
    ax.set(xlim=xs[[0, -1]], ylim=ys[[0, -1]], xlabel=names[0], ylabel=names[1])
    return _legend(ax)


def _ode_times(run: Trajectory) -> np.ndarray:
    ts = np.asarray(run.ts)
    if run._method is None or run.step is None:
        return ts
    step = float(run.step)
    return ts[0] + (ts - ts[0]) / step * time_between_iterates(run._method, step)


def history(
    trajectories: Any,
    *,
    y: str = "value",
    x: str = "time",
    minimum: float | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The "value" less `minimum`, or the "gradient" norm, by "time" or "gradients".

    A method's time is that of its ODE, which for Nesterov's schedule is k·√step.
    """
    excess = "$f$" if minimum is None else r"$f - f^\star$"
    columns = {
        "value": ("values", excess),
        "gradient": ("gradient_norms", r"$\|\nabla f\|$"),
    }
    column, y_name = _choose("y", y, columns)
    axes = {
        "time": ("ts", "time $t$"),
        "gradients": ("grads_spent", "gradient evaluations"),
    }
    axis, x_name = _choose("x", x, axes)
    ax, is_positive = _axes(ax), True
    for label, run in _runs(trajectories):
        if getattr(run, axis) is None:
            raise ValueError(
                f"The run {label} has no count of gradients at each row. Only "
                "`iterate` keeps one, and not for implicit methods."
            )
        heights = np.asarray(getattr(run, column))
        if y == "value" and minimum is not None:
            heights = heights - float(minimum)
        else:
            is_positive &= not (heights < 0).any() and bool((heights > 0).any())
        xs = _ode_times(run) if x == "time" else run.grads_spent
        _draw(ax, xs, heights, label)
    if is_positive:
        ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel=x_name, ylabel=y_name)
    return _legend(ax)


def convergence(studies: Any, *, x: str = "step", ax: "Axes | None" = None) -> "Axes":
    """Error against "step" or "gradients", with fitted slopes and the floor.

    Points left out of a fit are hollow.
    """
    axes = {
        "step": ("deltas", r"time step $\delta$"),
        "gradients": ("num_grads", "gradient evaluations"),
    }
    axis, x_name = _choose("x", x, axes)
    ax, studies = _axes(ax), _labelled(studies)
    for (label, study), marker in zip(studies, itertools.cycle(_MARKERS), strict=False):
        xs, used = getattr(study, axis), study.used
        errors = np.where(np.array(study.reasons) == "diverged", np.nan, study.errors)
        verdict = "no order" if study.order is None else f"order {study.order:.2f}"
        style = {"marker": marker, "markersize": 4, "linestyle": "none"}
        colour = _draw(ax, xs[used], errors[used], f"{label}, {verdict}", **style)
        ax.plot(xs[~used], errors[~used], color=colour, markerfacecolor="none", **style)
        if study.order is not None:
            line = study.deltas[used] ** study.order
            scale = errors[used][-1] / line[-1]
            ax.plot(xs[used], scale * line, color=colour, linewidth=1.1)
    floor = min(study.floor for _, study in studies)
    if 0 < floor < np.inf:
        ax.axhline(
            floor, color="0.45", linestyle=":", linewidth=1, label="reference's floor"
        )
    ax.set(xscale="log", yscale="log", xlabel=x_name, ylabel="error")
    ax.tick_params(which="minor", labelbottom=False)
    return _legend(ax)


def comparison(
    result: Comparison, *, y: int | str = "error", ax: "Axes | None" = None
) -> "Axes":
    """Each ODE's "error" against time, or coordinate number `y` with the iterates."""
    ax = _axes(ax)
    if y == "error":
        late = slice(result.start + 1, None)
        for resolution, errors in result.errors.items():
            _draw(ax, result.ts[late], errors[late], f"resolution {resolution}")
        ax.set(yscale="log", ylabel="distance from the iterates")
    else:
        for resolution, ws in result.paths.items():
            _draw(ax, result.ts, as_matrix(ws)[:, int(y)], f"resolution {resolution}")
        style = {
            "markersize": 3,
            "markevery": max(1, len(result.ts) // 100),
            "label": "iterates",
        }
        ax.plot(result.ts, as_matrix(result.iterates)[:, int(y)], "k.", **style)
        ax.set(ylabel=f"$w_{{{int(y) + 1}}}$")
    ax.set(xlabel=r"time $t = k\delta$")
    return _legend(ax)


def stability(
    methods: Method | Any,
    step: float = 1.0,
    *,
    extent: float = 2.5,
    k: int = LATE,
    ax: "Axes | None" = None,
) -> "Axes":
    """The eigenvalues λ, out to `extent`, at which each method is stable at `step`."""
    ax = _axes(ax)
    xs, ys = extent * np.linspace(-0.4, 1, 161), extent * np.linspace(-0.7, 0.7, 161)
    for label, method in _labelled(methods):
        radii = np.minimum(mode_radii(method, xs + 1j * ys[:, None], step, k), 10)
        colour = _draw(ax, [], [], label)
        ax.contourf(xs, ys, radii, [-1, 1 + ROUNDING], colors=colour, alpha=0.13)
        ax.contour(xs, ys, radii, [1 + ROUNDING], colors=colour, linewidths=1.4)
    for line in ax.axhline, ax.axvline:
        line(0, color="0.6", linewidth=0.6, zorder=0)
    scaled = r"\lambda" if step != 1 else r"(\mathrm{step} \cdot \lambda)"
    ax.set(aspect="equal", xlabel=rf"Re ${scaled}$", ylabel=rf"Im ${scaled}$")
    return _legend(ax, loc="upper right")
