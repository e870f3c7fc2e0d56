"""Named reasons to refuse or fail a run, and the record of which one applied."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .tree import where
from .types import Count, CountLike, Flag, FlagLike, Scalar

Failure = Literal["invalid", "diverged", "stalled", "out of steps"]


class Fault(NamedTuple):
    """A reason to refuse a run, which a flow's `check` can give.

    Args:
        message: the cause and the remedy. `{t}` and `{k}` in it become the time and
            the step at which the fault was found.
        status: what the run's `status` says.

    Example:
        >>> EARLY = ctopt.Fault("This flow needs a `t0` above 1, not {t}.")
        >>> EARLY.when(0.5 <= 1).failed
        True
    """

    message: str
    status: Failure = "invalid"

    def when(self, failed: FlagLike) -> "Check":
        """This fault, with a flag that says whether it applies."""
        return Check(failed=failed, fault=self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Check:
    failed: FlagLike
    fault: Fault = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outcome:
    """Which of several faults applied first, and where. Batched, one a member."""

    code: Count  # 0 for none, or one more than the index of the fault.
    t: Scalar
    k: Count
    faults: tuple[Fault, ...] = dataclasses.field(metadata={"static": True})

    @property
    def ok(self) -> Flag:
        return self.code == 0

    def has_status(self, status: Failure) -> Flag:
        matches = [False, *(fault.status == status for fault in self.faults)]
        return jnp.array(matches)[self.code]

    def followed_by(self, later: "Outcome") -> "Outcome":
        """This outcome if it is a fault, or else the later one."""
        code = jnp.where(later.ok, 0, later.code + len(self.faults))
        code, t, k = where(
            self.ok, (code, later.t, later.k), (self.code, self.t, self.k)
        )
        return Outcome(code=code, t=t, k=k, faults=self.faults + later.faults)

    def fault(self) -> Fault | None:
        """On the host: the first failed member's fault, with its numbers filled in."""
        codes = np.asarray(self.code).ravel()
        if not codes.any():
            return None
        member = np.argmax(codes != 0)
        fault = self.faults[codes[member] - 1]
        message = fault.message.replace("{t}", f"{np.ravel(self.t)[member]:g}")
        message = message.replace("{k}", f"{np.ravel(self.k)[member]}")
        return fault._replace(message=message)


def first_fault(checks: Sequence[Check], t: Scalar, k: CountLike = 0) -> Outcome:
    code = jnp.int32(0)
    for index, check in reversed(list(enumerate(checks))):
        code = jnp.where(check.failed, index + 1, code)
    return Outcome(
        # Or the compiler would copy the checks into each operation that reads the code.
        code=jax.lax.optimization_barrier(code),
        t=jax.lax.stop_gradient(t),
        k=jnp.asarray(k, "int32"),
        faults=tuple(check.fault for check in checks),
    )
