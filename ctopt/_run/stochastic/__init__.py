"""What `simulate` does with an SDE.

inputs      the problem that it needs, and the ODE that takes its place on shuffled rows
driver      from a state to a later one, by Diffrax
controller  the size of its steps
"""
