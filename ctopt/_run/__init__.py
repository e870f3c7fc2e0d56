"""The two drivers, which map a state to a state and rows, and what users call on them.

setup                     what every run holds: flow, problem, `save` and `until`
iterate, minimize         methods; `fixed` and `descent` are their drivers
safe_step, implicit       the step that `minimize` picks; its result's derivative
simulate                  flows; `adaptive` is their driver, and `flow_legs` calls it
flow_state, segment       where a flow stands; one call of Diffrax
controller, monitor       step size control, and what a step reports to it
error_scale, pieces       what an error is held against; where coefficients switch
tangent, kinks            what a run carries along when it is differentiated
stops, events, margins    `until` and restarts inside a step, and what can hide a dip
restart                   flows that restart
resume, sweep             going on; many runs at once
trajectory                the result; `reading` and `columns` work out what it shows
progress                  the bar of a run under a transformation
"""
