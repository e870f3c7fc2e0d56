"""The flow and the exact step, inside the terms that Diffrax hands to a solver."""

import diffrax
import equinox as eqx
import jax

from .._core.types import Scalar, ScalarLike

type Terms = diffrax.AbstractTerm


class ExactStepTerm(diffrax.ODETerm):
    """A term whose step from `t0` to `t1` is `step`, however t1 − t0 rounds."""

    t0: Scalar
    t1: Scalar
    step: Scalar

    def contr(self, t0: ScalarLike, t1: ScalarLike, **kwargs: object) -> ScalarLike:
        return self.step if t0 is self.t0 and t1 is self.t1 else t1 - t0


def _unwrapped(terms: Terms) -> Terms:
    # Inside `diffeqsolve` a term is wrapped; stepped by hand it is bare.
    is_term = lambda node: isinstance(node, diffrax.ODETerm | diffrax.MultiTerm)
    return next(filter(is_term, jax.tree.leaves(terms, is_leaf=is_term)), terms)


def field_of(terms: Terms) -> object:
    """The vector field of a single ODE term. Any other terms stand for themselves."""
    term = _unwrapped(terms)
    return term.vector_field if isinstance(term, diffrax.ODETerm) else term


def as_one_term(terms: Terms) -> Terms:
    """The sum of several ODE terms as one, whose field has the shape of the state."""
    several = _unwrapped(terms)
    if not isinstance(several, diffrax.MultiTerm):
        return terms
    if not all(isinstance(_unwrapped(x), diffrax.ODETerm) for x in several.terms):
        raise TypeError("This solver takes only ODE terms.")
    # Over a unit of time, each term's product is its field.
    unit = terms.contr(0.0, 1.0)
    return diffrax.ODETerm(lambda t, y, args: terms.vf_prod(t, y, args, unit))


def forward_step(terms: Terms, t0: Scalar, t1: Scalar) -> Scalar:
    """The step, for solvers that `diffeqsolve` cannot turn backward in time."""
    step = terms.contr(t0, t1)
    if isinstance(_unwrapped(terms), ExactStepTerm):
        return step
    message = "This solver only runs forward in time, so t1 must not be below t0."
    return eqx.error_if(step, step < 0, message)
