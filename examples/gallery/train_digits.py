"""Train an Equinox MLP on minibatches with the lookahead step, through Optax."""

import equinox as eqx
import jax
import numpy as np
import optax
from common import panels, save
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ctopt

images, digits = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, digits, random_state=0)
model = eqx.nn.MLP(64, 10, 64, 1, key=jax.random.key(0))
method = ctopt.Method(ctopt.ISHD(alpha=0.5, beta=0.3), ctopt.LookaheadEuler())
optimizer = ctopt.to_optax(method, step=0.2)
state = optimizer.init(eqx.filter(model, eqx.is_array))


@eqx.filter_jit
def train(model, state, x, y):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(
            jax.vmap(model)(x), y
        ).mean()

    change, state = optimizer.update(eqx.filter_grad(loss)(model), state, model)
    return eqx.apply_updates(model, change), state


rng, accuracies = np.random.default_rng(0), []
for _ in range(40):
    for rows in rng.permutation(len(x))[: len(x) // 64 * 64].reshape(-1, 64):
        model, state = train(model, state, x[rows], y[rows])
    accuracies.append(np.mean(jax.vmap(model)(x_test).argmax(axis=1) == y_test))
print(f"held-out accuracy: {accuracies[-1]:.3f}")
ax = panels(1)
ax.plot(range(1, 41), accuracies)
ax.set(xlabel="epoch", ylabel="held-out accuracy")
save(__file__)
