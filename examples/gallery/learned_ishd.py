"""Tune ISHD on subsamples of real data, and race it on subsamples of other rows."""

import jax
import numpy as np
import scipy.optimize
from common import SMALL, breast_cancer, panels, save

import ctopt

L2, TARGET, w0 = 1e-3, 1e-4, np.zeros(30)
features, labels = breast_cancer()
rng = np.random.default_rng(0)


def subsamples(rows, count):
    picks = (rng.choice(rows, 150, replace=False) for _ in range(count))
    return [
        ctopt.problems.LogisticRegression(features[i], labels[i], L2) for i in picks
    ]


seen, unseen = np.array_split(rng.permutation(len(labels)), 2)
training, held_out = subsamples(seen, 16), subsamples(unseen, 3 if SMALL else 20)

constant = lambda value: ctopt.Schedule([value] * 5, end=60)
start = ctopt.Method(
    ctopt.ISHD(constant(0.3), constant(1), constant(1)), ctopt.LookaheadEuler()
)
tuned = ctopt.tune(
    start, training, w0, step=0.5, num_steps=80, trials=150 if SMALL else 400
)
print(tuned)


def runs_on(f):
    step = 1 / (np.linalg.norm(f.features, 2) ** 2 / 4 / len(f.labels) + L2)
    return {
        "tuned ISHD": ctopt.iterate(tuned.method, f, w0, tuned.step, 1500),
        "Nesterov at 1/L": ctopt.iterate(ctopt.nesterov(), f, w0, step, 1500),
        "restarted Nesterov": ctopt.iterate(
            ctopt.nesterov(restart="gradient"), f, w0, step, 1500
        ),
    }


def needed(run):
    reached = np.flatnonzero(run.gradient_norms <= TARGET)
    return run.grads_spent[reached[0]] if len(reached) else np.inf


evaluate = jax.jit(jax.value_and_grad(lambda w, f: f(w)))


def needed_by_lbfgs(f):
    norms = []

    def watched(w):
        value, g = evaluate(w, f)
        norms.append(np.linalg.norm(g))
        return value, g

    options = {"gtol": TARGET / 100, "ftol": 0}
    scipy.optimize.minimize(watched, w0, jac=True, method="L-BFGS-B", options=options)
    return 1 + np.argmax(np.array(norms) <= TARGET)


counts = [
    {name: needed(run) for name, run in runs_on(f).items()}
    | {"L-BFGS": needed_by_lbfgs(f)}
    for f in held_out
]
for name in counts[0]:
    column = np.array([row[name] for row in counts], float)
    print(f"{name}: median {np.median(column):.0f}, most {column.max():.0f} gradients")
ax = ctopt.plot.history(runs_on(held_out[0]), y="gradient", x="gradients", ax=panels(1))
ax.set(xlim=(0, 600), ylim=(1e-8, 3), title="A held-out problem")
save(__file__)
