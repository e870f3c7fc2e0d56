"""Adam's flow, from Optax's code alone, on a small network for real data."""

import equinox as eqx
import jax
import optax
from common import SMALL, breast_cancer, panels, save

import ctopt

features, labels = breast_cancer()
model = eqx.nn.MLP(30, "scalar", 8, 1, jax.nn.softplus, key=jax.random.key(0))


def loss(model):
    return optax.sigmoid_binary_cross_entropy(jax.vmap(model)(features), labels).mean()


adam = ctopt.from_optax(
    lambda step: optax.adam(step, 0.8, 0.9, eps_root=1e-4), name="Adam"
)
result = ctopt.compare(adam, loss, model, step=1e-4, num_steps=400 if SMALL else 3000)
print(ctopt.derive(adam), result, sep="\n")
ctopt.plot.comparison(result, ax=panels(1)).set_title("Adam and its flows")
save(__file__)
