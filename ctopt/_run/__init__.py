"""The two drivers, which map a state to a state and rows, and what users call on them.

setup                     what every run holds: flow, problem, `save` and `until`
iterate, minimize         methods; `fixed` and `descent` are their drivers
safe_step, implicit       the step that `minimize` picks; its result's derivative
simulate                  flows; `opening` and `adaptive` are their driver
flow_run, flow_result     calling it: by `flow_legs` from the host, or `flow_whole`
default_solvers           which to take; `dense_cost` prices the dense one
flow_state, segment       where a flow stands; one call of Diffrax
controller, monitor       step size control, and what a step reports to it
halts                     the parts of that control which hand back to the driver
gates, strips, regrowth   what a step can leap; what a decay can lose
error_scale, pieces       what an error is held against; where coefficients switch
tangent, kinks            what a run carries along when it is differentiated
stops, events, margins    `until` and restarts inside a step, and what can hide a dip
restart                   flows that restart
resume, sweep             going on; many runs at once, by `blocks` and `deferral`
trajectory                the result; `reading` and `columns` work out what it shows
callbacks                 whether a host callback has changed since the run
progress                  the bar of a run under a transformation
"""
