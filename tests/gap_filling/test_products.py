import jax
import numpy as np
import pytest

from nmp_jax.models.dense_product import cpu_dot_general
from nmp_jax.models.window_product import window_product


def assert_same_with_gradients(ours, plain, *shapes):
    rng = np.random.default_rng(0)
    arguments = [rng.normal(size=shape).astype("f") for shape in shapes]

    def everything(function):
        outputs, pull_back = jax.vjp(function, *arguments)
        return function(*arguments), outputs, *pull_back(jax.numpy.cos(outputs))

    for actual, expected in zip(
        *jax.jit(lambda: (everything(ours), everything(plain)))(), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(("length", "window"), [(8, 10), (7, 5), (1, 15)])
def test_the_window_product_is_a_convolution(length, window):
    def convolution(steps, matrix):
        kernel = matrix.reshape(window, 3, -1)
        return jax.lax.conv_general_dilated(
            steps,
            kernel,
            (1,),
            "VALID",
            dimension_numbers=("HNC", "HIO", "HNC"),
            precision="highest",
        )

    with jax.default_matmul_precision("highest"):
        assert_same_with_gradients(
            window_product, convolution, (length + window - 1, 2, 3), (window * 3, 4)
        )


def test_the_dense_product_is_a_product():
    with jax.default_matmul_precision("highest"):
        assert_same_with_gradients(cpu_dot_general, jax.numpy.matmul, (5, 2, 7, 3), (3, 4))
