"""A method's mean and spread beside those of its SDEs: `compare` with a key."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from .._core.inputs import as_model
from .._core.types import Model
from .._derive.equation import Equation
from .._method.method import Method
from .._problem.sampling import Seed, branch
from .ensemble import Ensemble, Sampler, standard_error
from .reference import Subject
from .results import Comparison
from .table import table
from .weak_error import most_samples, sample_until_clear
from .weak_order import steps_an_epoch

_MOST_INTERVALS = 50


@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    """Statistics of random paths at each time, as NumPy arrays.

    Attributes:
        mean: the position's mean.
        deviation: the standard deviation of each of its coordinates.
        value: the objective's mean.
        value_deviation: its standard deviation.
        value_error: the standard error of `value`.
        spread: the trace of the position's covariance.
        spread_error: its standard error.
        num_samples: the paths that were sampled.
    """

    mean: Model
    deviation: Model
    value: np.ndarray
    value_deviation: np.ndarray
    value_error: np.ndarray
    spread: np.ndarray
    spread_error: np.ndarray
    num_samples: int


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class WeakComparison(Comparison):
    """Its `iterates` and `paths` are means, and its `errors` the distances of those.

    Attributes:
        error_bars: how large noise alone makes each of `errors`.
        method: the method's `Moments`.
        equations: those of each SDE, by resolution.
    """

    error_bars: dict[int, np.ndarray]
    method: Moments
    equations: dict[int, Moments]

    def __repr__(self) -> str:
        named = {f"resolution {r}": moments for r, moments in self.equations.items()}
        rows = [
            (
                name,
                f"{x.value[-1]:.6g} ± {x.value_error[-1]:.0e}",
                f"{x.spread[-1]:.6g} ± {x.spread_error[-1]:.0e}",
                str(x.num_samples),
            )
            for name, x in ({"iterates": self.method} | named).items()
        ]
        body = table((f"at t = {self.ts[-1]:.6g}", "E f", "tr Cov", "paths"), rows)
        return "\n".join([self.label, body, *self.notes])


def _as_rows(matrix: np.ndarray, subject: Subject) -> Model:
    leaves, structure = jax.tree.flatten(subject.start.w)
    pieces = np.split(matrix, np.cumsum([x.size for x in leaves])[:-1], axis=1)
    rows = [
        x.reshape(len(x), *like.shape) for x, like in zip(pieces, leaves, strict=True)
    ]
    return as_model(structure.unflatten(rows), subject.start.fixed)


def _moments(ensemble: Ensemble, subject: Subject) -> Moments:
    bins = ensemble.sums.without_each_bin()
    value = bins.value.mean(axis=0)
    value_variance = np.maximum(bins.value_squared.mean(axis=0) - value**2, 0)
    return Moments(
        mean=_as_rows(bins.w.mean(axis=0), subject),
        deviation=_as_rows(np.sqrt(bins.variances.mean(axis=0)), subject),
        value=value,
        value_deviation=np.sqrt(value_variance),
        value_error=standard_error(bins.value),
        spread=bins.spread.mean(axis=0),
        spread_error=standard_error(bins.spread),
        num_samples=ensemble.num_samples,
    )


def _steps_of_rows(num_steps: int, epoch: int) -> np.ndarray:
    epochs = num_steps // epoch
    if not epochs:
        raise ValueError(f"On shuffled rows, take an epoch of {epoch} steps or more.")
    count = min(epochs, _MOST_INTERVALS)
    return epoch * np.round(np.linspace(0, epochs, count + 1))


def compare_weakly(
    method: Method,
    equations: Sequence[Equation],
    subject: Subject,
    step: float,
    num_steps: int,
    seed: Seed,
    max_samples: int | None,
) -> WeakComparison:
    delta = equations[-1].delta(step)
    ks = _steps_of_rows(num_steps, steps_an_epoch(subject))
    most = most_samples(subject, num_steps, max_samples)
    sampler = Sampler(subject, 0.0, most)
    iterates = sampler.of_method(method, step, ks, branch(seed, 0))
    ensembles = {}
    notes = []
    for equation in equations:
        resolution = equation.resolution
        own_seed = branch(seed, 1 + resolution)
        paths = sampler.of_sde(equation.sde(step), ks * delta, own_seed)
        found = sample_until_clear(iterates, paths, most)
        ensembles[resolution] = paths
        if not np.isfinite(paths.sums.value).all():
            notes.append(f"Some paths at resolution {resolution} diverged.")
        elif np.isfinite(found.of_value.value) and not any(x.is_clear for x in found):
            notes.append(f"Noise hides the error of resolution {resolution}.")
    if not np.isfinite(iterates.sums.value).all():
        notes.append("Some runs of the method diverged at this step.")

    own = iterates.sums.without_each_bin().w
    gaps = {r: x.sums.without_each_bin().w - own for r, x in ensembles.items()}
    length = lambda vectors: np.linalg.norm(vectors, axis=1)
    of_method = _moments(iterates, subject)
    of_equations = {r: _moments(x, subject) for r, x in ensembles.items()}
    return WeakComparison(
        label=method.label,
        ts=ks * delta,
        iterates=of_method.mean,
        paths={r: x.mean for r, x in of_equations.items()},
        errors={r: length(x.mean(axis=0)) for r, x in gaps.items()},
        delta=delta,
        start=0,
        conventions={"time": f"t = kδ, with {equations[-1].time_scale} = {delta:.6g}"},
        notes=tuple(notes),
        error_bars={r: length(standard_error(x)) for r, x in gaps.items()},
        method=of_method,
        equations=of_equations,
    )
