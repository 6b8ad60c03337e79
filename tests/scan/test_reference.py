"""Holds the reference scan to the cells' published equations, in NumPy and float64."""

import jax
import numpy as np
import pytest

from nmp_jax.scan import CELLS
from tests.scan.support import assert_close, random_case, values_and_gradients

LENGTHS = np.array([5, 0, 3, 1])


def logistic(x):
    return 1 / (1 + np.exp(-x))


def rnn(weights, x, h):
    return (np.tanh(x @ weights.input + h @ weights.recurrent + weights.bias),)


def gru(weights, x, h):
    x_z, x_r, x_g = np.split(x @ weights.input + weights.bias, 3)
    h_z, h_r, h_g = np.split(h @ weights.recurrent + weights.recurrent_bias, 3)
    z, r = logistic(x_z + h_z), logistic(x_r + h_r)
    return (z * h + (1 - z) * np.tanh(x_g + r * h_g),)


def lstm(weights, x, h, c):
    i, f, g, o = np.split(x @ weights.input + h @ weights.recurrent + weights.bias, 4)
    c = logistic(f) * c + logistic(i) * np.tanh(g)
    return logistic(o) * np.tanh(c), c


EQUATIONS = {"rnn": rnn, "gru": gru, "lstm": lstm}


def by_hand(name, reverse, weights, inputs, initial):
    outputs, finals = np.zeros((len(inputs), *initial[0].shape)), []
    for row, length in enumerate(LENGTHS):
        state = [x[row] for x in initial]
        for t in reversed(range(length)) if reverse else range(length):
            state = EQUATIONS[name](weights, inputs[t, row], *state)
            outputs[t, row] = state[0]
        finals.append(state)
    return outputs, tuple(np.stack(finals, axis=1))


def inner(xs, ys):
    return sum(jax.tree.leaves(jax.tree.map(np.vdot, xs, ys)))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", CELLS)
def test_reference_follows_the_equations(name, reverse):
    cell = CELLS[name]
    case, direction = (random_case(cell, 5, 4, 6, seed=seed) for seed in range(2))
    result = jax.jit(
        lambda case: values_and_gradients(
            cell, case, lengths=LENGTHS, reverse=reverse, implementation="reference"
        )
    )(case)

    def moved(distance):
        point = jax.tree.map(lambda x, d: x + distance * np.float64(d), case[:3], direction[:3])
        return by_hand(name, reverse, *point)

    assert_close((result["outputs"], result["final"]), moved(0), 1e-5)
    slope = (inner(moved(1e-6), case[3:]) - inner(moved(-1e-6), case[3:])) / 2e-6
    gradients = result["d_weights"], result["d_inputs"], result["d_state"]
    assert inner(gradients, direction[:3]) == pytest.approx(slope, rel=1e-4)
