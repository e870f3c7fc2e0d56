"""The two ways in which a derivation can fail."""


class NotSymbolic(Exception):
    """The method can't be expanded on symbols. Its code may still give a flow."""


def no_ode(label: str, reason: str) -> ValueError:
    return ValueError(f"{label} has no ODE that ctopt can derive: {reason}.")
