"""An output layer and its loss as one Hopper kernel, so that no logit reaches memory.

A block owns 64 rows, and goes through the logits 64 columns at a time. It writes the loss's slopes
once, for the one large product that gives the weights' gradient.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float

from nmp_jax.scan.gpu.block import Ref, plgpu, store
from nmp_jax.scan.gpu.operations import lowerable
from nmp_jax.scan.gpu.plan import TILE

_SLOTS = 2  # one tile is loaded while another is used
_COPIED_ROWS = 8  # a copy starts at a multiple of this
_SWIZZLED = (plgpu.TilingTransform((_COPIED_ROWS, TILE)), plgpu.SwizzleTransform(128))
_COMPILER = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)


def row_losses(
    loss: Callable[[Array, Array], tuple[Array, Array]],
    hidden: Float[Array, "T B F"],
    matrix: Float[Array, "F W*K"],
    bias: Float[Array, " W*K"],
    targets: Bool[Array, "T+W-1 B K"],
    gradients: bool,
    interpret: bool,
) -> tuple[Array, ...]:
    """Returns each row's loss and, with `gradients`, its slopes and the gradient of `hidden`.

    F and K must be multiples of 64.
    """
    (steps, sequences, features), keys = hidden.shape, targets.shape[-1]
    batch = sequences + -sequences % _COPIED_ROWS
    rows, tiles = steps * batch, len(bias) // TILE

    def kernel(hidden: Ref, matrix: Ref, bias: Ref, targets: Ref, *refs: Ref) -> None:
        *results, own_hidden, weights, truths, sent, has_hidden, arrived = refs
        first = lax.axis_index("block") * TILE
        own = pl.ds(first, TILE)

        def fetch(tile: Array) -> None:
            slot, column = lax.rem(tile, _SLOTS), tile * TILE
            later = pl.ds(first + lax.div(column, keys) * batch, TILE)
            truth = targets.at[later, pl.ds(lax.rem(column, keys), TILE)]
            plgpu.copy_gmem_to_smem(truth, truths.at[slot], arrived.at[slot])
            plgpu.copy_gmem_to_smem(
                matrix.at[:, pl.ds(column, TILE)], weights.at[slot], arrived.at[slot]
            )

        def add_tile(tile: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            tile = tile.astype(jnp.int32)
            slot, columns = lax.rem(tile, _SLOTS), pl.ds(pl.multiple_of(tile * TILE, TILE), TILE)
            biases = plgpu.load(
                bias.at[columns], layout=plgpu.Layout.WGMMA.reduce(0), optimized=False
            )
            plgpu.barrier_wait(arrived.at[slot])
            logits = _product(own_hidden, weights.at[slot])
            logits += _spread(lax.broadcast_in_dim(biases, logits.shape, [1]))
            truth = plgpu.load(truths.at[slot], layout=plgpu.Layout.WGMMA).astype(jnp.float32) > 0
            values, slopes = lowerable(loss, logits, truth)
            added = [values]
            if gradients:
                plgpu.wait_smem_to_gmem(_SLOTS - 1, wait_read_only=True)
                sent[slot] = slopes = slopes.astype(jnp.bfloat16)
                if interpret:  # JAX 0.11's interpreter takes no operand from registers
                    added.append(
                        jnp.dot(slopes, weights[slot].T, preferred_element_type=jnp.float32)
                    )
                else:
                    added.append(_product(slopes, weights.at[slot].transpose((1, 0))))
            plgpu.commit_smem()  # also waits until every warp has read the slot
            if gradients:
                plgpu.copy_smem_to_gmem(sent.at[slot], results[1].at[own, columns])
            pl.when(tile + _SLOTS < tiles)(lambda: fetch(tile + _SLOTS))
            return tuple(map(jnp.add, sums, added))

        plgpu.copy_gmem_to_smem(hidden.at[own], own_hidden, has_hidden)
        for tile in range(min(_SLOTS, tiles)):
            fetch(jnp.int32(tile))
        plgpu.barrier_wait(has_hidden)
        widths = (TILE, features)[: 1 + gradients]
        zeros = tuple(_spread(jnp.zeros((TILE, width), jnp.float32)) for width in widths)
        values, *d_hidden = lax.fori_loop(0, tiles, add_tile, zeros)
        store(results[0].at[own], values.sum(1))
        if gradients:
            store(results[2].at[own], d_hidden[0].astype(jnp.bfloat16))
            plgpu.wait_smem_to_gmem(0)

    def in_whole_tiles(x: Array) -> Array:
        x = jnp.pad(x.astype(jnp.bfloat16), [(0, 0), (0, batch - sequences), (0, 0)])
        return jnp.pad(x.reshape(-1, x.shape[-1]), [(0, -rows % TILE), (0, 0)])

    def shared(*shape: int) -> Any:
        return plgpu.SMEM(shape, jnp.bfloat16, transforms=_SWIZZLED)

    padded = rows + -rows % TILE
    types = [jax.ShapeDtypeStruct((padded,), jnp.float32)]
    types += [
        jax.ShapeDtypeStruct((padded, n), jnp.bfloat16) for n in (len(bias), features)
    ] * gradients
    results = plgpu.kernel(
        kernel,
        out_type=tuple(types),
        scratch_types=[
            shared(TILE, features),
            shared(_SLOTS, features, TILE),
            shared(_SLOTS, TILE, TILE),
            shared(_SLOTS, TILE, TILE),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2, num_barriers=_SLOTS),
        ],
        compiler_params=_COMPILER,
        grid=(padded // TILE,),
        grid_names=("block",),
        kernel_name="readout",
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )(in_whole_tiles(hidden), matrix.astype(jnp.bfloat16), bias, in_whole_tiles(targets))
    return tuple(x[:rows].reshape(steps, batch, *x.shape[1:])[:, :sequences] for x in results)


def _product(left: Ref | Array, right: Ref) -> Array:
    def multiply(sums: Ref) -> Array:
        plgpu.wgmma(sums, left, right)
        return sums[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def _spread(value: Array) -> Array:
    return plgpu.layout_cast(value, plgpu.Layout.WGMMA)
