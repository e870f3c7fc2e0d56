"""SGD's SDE knows only step/batch, so while it holds, both may grow together."""

import jax
import numpy as np
from common import SMALL, digits, panels, save, softmax_loss

import ctopt

data, w0, t1 = digits(), np.zeros((64, 10)), 192
keys = jax.random.split(jax.random.key(0), 4 if SMALL else 32)
step_a_row = 1 / 32
sizes = [4, 16, 512] if SMALL else [4, 16, 64, 256, 512]


def runs_with(batch_size):
    f = ctopt.Minibatch(softmax_loss, data, batch_size, "replace")
    step = step_a_row * batch_size
    num_steps = round(t1 / step)
    run = lambda key: ctopt.iterate(
        ctopt.gradient_descent(), f, w0, step, num_steps, key=key, every=num_steps // 12
    )
    return ctopt.sweep(run, keys)


runs = {f"batch {size}, step {step_a_row * size:g}": runs_with(size) for size in sizes}
finals = [float(batch.values[:, -4:].mean()) for batch in runs.values()]
for name, final in zip(runs, finals, strict=True):
    print(f"{name}: f = {final:.3f}")
ctopt.plot.history(runs, ax=panels(1))
save(__file__)
