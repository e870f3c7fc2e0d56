"""The driver of flows, from the outside in.

run, result      the way in; what comes back
legs, whole      a run from the host; a run under a transformation
default_solvers  which solvers to take
opening          getting ready: from a start or a state, or with another solver
advance          from a state to a later one, and rows
segment          one call of Diffrax
regrowth         whether a coordinate has grown back from lost digits
"""
