"""ISHD on logistic regression, four solvers as optimizers, and their orders."""

import diffrax
import jax.numpy as jnp
from matplotlib import pyplot
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import ctopt

features, labels = load_breast_cancer(return_X_y=True)
f = ctopt.problems.LogisticRegression(scale(features), labels, l2=0.01)
w0 = jnp.zeros(30)

flow = ctopt.ISHD(alpha=lambda t: 3 / t, beta=0.1)
solvers = ctopt.LookaheadEuler(), diffrax.Heun(), diffrax.Bosh3(), diffrax.Tsit5()
methods = [ctopt.Method(flow, solver) for solver in solvers]

path = ctopt.simulate(flow, f, w0, t1=60.0)
print(f"The flow takes f from {path.values[0]:.4f} to {path.values[-1]:.4f}.")
runs = {m.label: ctopt.iterate(m, f, w0, step=0.5, num_steps=120) for m in methods}
# From t0 = 0, where α is singular, Tsit5's first few steps would cap its order near 4.
studies = ctopt.convergence(methods, f, w0, t0=1.0, t1=6.0)
print(studies)

figure, axes = pyplot.subplots(1, 3, figsize=(12.5, 3.7), layout="constrained")
ctopt.plot.history(runs, y="gradient", x="gradients", ax=axes[0])
ctopt.plot.convergence(studies, ax=axes[1]).get_legend().remove()
ctopt.plot.convergence(studies, x="gradients", ax=axes[2])
titles = "Solvers as optimizers", "Error against step", "Error against cost"
for ax, title in zip(axes, titles, strict=True):
    ax.set_title(title)
figure.savefig("quickstart.png", dpi=130)
print("Saved quickstart.png")
