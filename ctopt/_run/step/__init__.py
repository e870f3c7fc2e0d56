"""What ctopt plugs into Diffrax's loop, to watch and judge each adaptive step.

monitor                 the solver, which reports on each step
controller              step size control
guards, halts           its parts that shorten a step, or hand back to the driver
error_scale             what an error is held against
dense_cost              what a dense solver would cost
gates, strips           narrow features that a step could leap
stops, events, margins  `until` and restarts inside a step, and what can hide a dip
tangent, kinks          what a run carries along when it is differentiated
"""
