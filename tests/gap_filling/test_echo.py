import functools

import jax
import numpy as np
import pytest

from nmp_jax.config.schema import ScanConfig
from nmp_jax.models import Dropout, Echo, Repeat
from nmp_jax.models.lookup import Lookup

WINDOW = 3


@pytest.fixture(scope="module", params=[49, 176], ids=["grid", "clock"])
def echo(request):
    """`run(lead_in, chunks, every)` gives the logits; every weight is far from its first value."""
    model, rng = (
        Echo(request.param, WINDOW, ScanConfig(precision="float32"), units=4, layers=1, memory=64),
        np.random.default_rng(0),
    )
    shapes = jax.eval_shape(model.fresh_parameters, jax.random.key(0))
    params = {"params": jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype("f"), shapes)}
    start = jax.jit(functools.partial(model.apply, params, method="start"))

    @functools.partial(jax.jit, static_argnums=2)
    def call(state, steps, every):
        return model.apply(params, state, steps, Dropout(), every, method="predict_every")

    def run(steps, chunk=96, every=1):
        state, logits = start(steps[: WINDOW - 1]), []
        for first in range(WINDOW - 1, len(steps), chunk):
            state, new = call(state, steps[first : first + chunk], every)
            logits.append(new)
        return np.concatenate(logits)

    figure = rng.random((7, 2, request.param)) < 0.1
    steps = np.tile(figure, (14, 1, 1)) ^ (rng.random((98, 2, request.param)) < 0.01)
    return run, steps.astype(np.float32)


def test_no_output_depends_on_the_future_or_on_another_row(echo):
    run, steps = echo
    before = run(steps)
    for cut in 2, 3, 40, 90:
        changed = steps.copy()
        changed[cut:], changed[:, 1] = 1 - steps[cut:], 0
        after = run(changed)
        np.testing.assert_array_equal(after[: cut - 2, 0], before[: cut - 2, 0])
        assert (after[cut - 2, 0] != before[cut - 2, 0]).any()


def test_chunks_and_strides_change_nothing(echo):
    run, steps = echo
    np.testing.assert_allclose(run(steps, chunk=8, every=4), run(steps)[3::4], atol=2e-4)


def test_the_look_up_scores_lags_as_a_plain_loop_does():
    lookup, rng = Lookup(40, 2, memory=12, spans=(5,), candidates=1), np.random.default_rng(1)
    roll = rng.random((50, 40)) < 0.2
    steps = roll[:, None, None]
    _, matches = jax.jit(lambda: lookup(lookup.start(steps[:0]), steps))()
    down = np.vstack([np.zeros((12, 40), bool), roll])
    marks = np.hstack([down, down & ~np.roll(down, 1, 0)]) * np.repeat([1, 1.5], 40)
    marks[0], scores, perfect, decay = 0, np.zeros(14), 0, np.exp(-1 / 5)
    for now in range(12, 62):
        gains = [
            np.minimum(marks[now], marks[now - lag]).sum() * 1.4 - 0.4 * marks[now - lag].sum()
            for lag in range(1, 13)
        ]
        carried = np.maximum(scores[1:-1], 0.95 * np.maximum(scores[2:], scores[:-2]))
        scores[1:-1], perfect = decay * carried + gains, decay * perfect + marks[now].sum()
        best = scores.max() / (perfect + 1)
        assert matches.quality[0, 0, 0, now - 12] == pytest.approx(best, abs=1e-5)
        assert best == 0 or matches.lag[0, 0, 0, now - 12] == scores.argmax()


def test_repeat_goes_on_from_the_matching_passage_and_otherwise_holds():
    rng, model = np.random.default_rng(0), Repeat(49, 10, ScanConfig())
    theme, other, figure = (rng.random((steps, 49)) < 0.08 for steps in (40, 300, 3))
    roll = np.vstack([theme, other, theme, np.tile(figure, (20, 1))])
    steps = roll[:, None].astype(np.float32)
    logits = jax.jit(
        lambda: model.apply({}, model.apply({}, steps[:0], method="start"), steps, Dropout())
    )()[1]
    on = np.asarray(logits[:, 0]) > 0
    assert (on[0] == roll[0]).all()
    assert (on[360] == theme[21:31]).all()
    assert (on[-11] == roll[-10:]).all()  # a figure shorter than the window goes round
