"""SGD on the digits, beside its two SDEs and gradient flow, which has no noise."""

import jax
import numpy as np
from common import SMALL, digits, panels, save, softmax_loss

import ctopt

rows = slice(200 if SMALL else None)
data = jax.tree.map(lambda x: x[rows], digits())
f, w0 = ctopt.Minibatch(softmax_loss, data, batch_size=8), np.zeros((64, 10))
step, num_steps = 0.4, 25 if SMALL else 100
result = ctopt.compare(
    ctopt.gradient_descent(),
    f,
    w0,
    step,
    num_steps,
    resolutions=[0] if SMALL else [0, 1],
    key=jax.random.key(0),
    max_samples=128,
)
flow = ctopt.simulate(ctopt.GradientFlow(), f, w0, result.ts[-1], ts=result.ts)
print(result)
print(f"gradient flow: f = {flow.values[-1]:.6g}")

late = slice(len(result.ts) // 2, None)
miss = lambda values: abs(np.mean((values - result.method.value)[late]))
misses = {"SDE": miss(result.equations[0].value), "gradient flow": miss(flow.values)}

left, right = panels(2)
left.plot(flow.ts, flow.values, "k:", label="gradient flow")
ctopt.plot.comparison(result, ax=left).set(yscale="log")
ctopt.plot.comparison(result, y="spread", ax=right)
save(__file__)
