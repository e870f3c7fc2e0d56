"""The drivers, which map a state to a state and rows, and what users call on them.

setup, pieces         what every run holds; where its coefficients switch
iterate, minimize     methods; `fixed` and `descent` are their drivers
safe_step, implicit   the step that `minimize` picks; its result's derivative
simulate              flows; `adaptive/` is their driver, and `step/` judges each step
stochastic/           the driver of SDEs
flow_state, restart   where a flow stands; flows that restart
resume, callbacks     going on; whether a host callback has changed since the run
sweep                 many runs at once, by `blocks` and `deferral`
trajectory            the result; `reading` and `columns` work out what it shows
progress              the bar of a run under a transformation
"""
