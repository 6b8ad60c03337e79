"""An output layer, its loss and all their gradients as one CPU kernel. No logit reaches memory."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jaxtyping import Array, Bool, Float, Int

from nmp_jax.scan.cpu.chunks import chunk_scratch, chunks, groups
from nmp_jax.scan.cpu.code import Code, round_up
from nmp_jax.scan.cpu.instruction_sets import InstructionSet
from nmp_jax.scan.cpu.launch import Job, Launch
from nmp_jax.scan.cpu.products import (
    Panels,
    Rows,
    clear,
    float_rows,
    multiply,
    pack,
    pack_transposed,
    panels_size,
    rows_size,
    stage,
    staged_rows,
    unstage,
)
from nmp_jax.scan.cpu.vector_math import on_vectors
from nmp_jax.scan.elementwise import describe, trace

CHUNK_ROWS = 96
LossAndSlope = Callable[[Array, Array], tuple[Array, Array]]  # of a logit and its target


def loss_and_gradients(
    isa: InstructionSet,
    loss: LossAndSlope,
    every: int,
    gradients: bool,
    hidden: Float[Array, "T B F"],
    matrix: Float[Array, "F W*K"],
    bias: Float[Array, " W*K"],
    targets: Bool[Array, "T*every+W-1 B K"],
    lengths: Int[Array, " B"],
) -> tuple[Float[Array, ""], list[Array]]:
    """Returns the summed loss, and the gradients of `hidden` and of the matrix over the bias."""
    (steps, batch, features), keys = hidden.shape, targets.shape[-1]
    window, wanted = len(bias) // keys, features * gradients
    sizes = {"steps": steps, "batch": batch, "features": features, "d_width": wanted}
    sizes |= {"keys": keys, "window": window, "every": every, "chunk_rows": CHUNK_ROWS}
    width = window * round_up(keys, isa.lanes)
    scratch = chunk_scratch(CHUNK_ROWS) | {
        "staged_matrix": rows_size(features, width),
        "matrix_panels": panels_size(isa, features, width),
        "transposed_panels": panels_size(isa, width, features),
        "staged_hidden": rows_size(CHUNK_ROWS, features),
        "hidden_panels": panels_size(isa, CHUNK_ROWS, features),
        "logits": rows_size(CHUNK_ROWS, max(width, features)),
        "slopes": rows_size(CHUNK_ROWS, width),
        "slope_panels": panels_size(isa, CHUNK_ROWS, width),
        "matrix_sums": rows_size(features + 1, width),
    }
    traced = trace(loss, jnp.float32, jnp.bool_)
    results = {"d_hidden": (steps, batch, wanted)}
    sums = {"d_weights": (wanted + gradients, len(bias)), "total": (isa.lanes,)}
    emit, work = functools.partial(_emit, traced), steps * batch * matrix.size
    launch = Launch(isa, emit, describe(traced), sizes, results, sums, scratch, batch, work)
    operands = {"hidden": hidden, "matrix": matrix, "bias": bias, "targets": targets}
    *gradient, total = launch(**operands, lengths=lengths).values()
    return total.sum(), gradient


def _emit(loss: ClosedJaxpr, code: Code, job: Job) -> None:
    padded_keys = round_up(job.keys, code.isa.lanes)
    width, outputs = job.window * padded_keys, job.window * job.keys
    staged, sums = staged_rows(job.staged_matrix, width), float_rows(job.matrix_sums, width)
    matrix, transposed = (
        Panels(job.matrix_panels, job.features),
        Panels(job.transposed_panels, width),
    )
    with code.loop(job.window) as w:
        own = Rows(job.matrix + w * job.keys, outputs)
        stage(code, own, staged.below(0, w * padded_keys), job.features, job.keys)
    pack(code, staged, matrix, width)
    pack_transposed(code, staged, transposed, job.d_width)
    clear(code, sums.start, sums.stride * (job.features + 1))  # the last row is the bias's
    job.total.store(code.zeros)
    hidden, slopes = staged_rows(job.staged_hidden, job.features), staged_rows(job.slopes, width)
    logits, targets = float_rows(job.logits, width), Rows(job.targets, job.keys)

    with (
        groups(code, job) as group,
        chunks(code, job, group, code.integer(0), job.d_hidden, job.d_width) as chunk,
    ):
        with chunk.rows() as row:
            own = Rows(job.hidden, job.features).below(row.place)
            stage(code, own, hidden.below(row.index), 1, job.features)
        multiply(hidden, matrix, logits, chunk.count, width)
        chunk_total = code.variable(code.zeros)
        with chunk.rows() as row:
            row_total = code.variable(code.zeros)  # short sums round less than one long one
            with code.loop(job.window) as w, code.vectors(job.keys) as (key, lanes):
                column, time = w * padded_keys + key, (row.time + 1) * job.every - 1 + w
                logit = logits.at(row.index, column).load() + (
                    job.bias + (w * job.keys + key)
                ).load(lanes)
                target = targets.at(time * job.batch + row.sequence, key).load(lanes).differs(0.0)
                value, slope = (
                    lanes.inside.choose(x, 0.0) for x in on_vectors(code, loss, [logit, target])
                )
                row_total.set(row_total.get() + value)
                slopes.at(row.index, column).store(slope)
                sums.at(job.features, column).add(slope)
            chunk_total.set(chunk_total.get() + row_total.get())
        job.total.add(chunk_total.get())

        with code.when(job.d_width):
            left, right = (Panels(p, chunk.count) for p in (job.hidden_panels, job.slope_panels))
            pack(code, hidden, left, job.features)
            pack(code, slopes, right, width)
            multiply(left, right, sums, job.features, width, add=1)
            d_hidden = float_rows(job.logits, job.features)
            multiply(slopes, transposed, d_hidden, chunk.count, job.features)
            with chunk.rows() as row:
                own = Rows(job.d_hidden, job.features).below(row.place)
                unstage(code, d_hidden.below(row.index), own, 1, job.features)

    with code.when(job.d_width), code.loop(job.window) as w:
        own = Rows(job.d_weights + w * job.keys, outputs)
        unstage(code, sums.below(0, w * padded_keys), own, job.features + 1, job.keys)
