"""Holds the kernel to the XLA scan on the device at hand, before anything relies on it."""

import contextlib
import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax.extend.backend import get_default_device

from data_pipeline.errors import UserError
from data_pipeline.files import atomic_write, cache_folder
from nmp_jax.scan.cells import Cell
from nmp_jax.scan.dispatch import run
from nmp_jax.scan.target import Target
from nmp_jax.scan.weights import Weights
from nmp_jax.scan.wiring import trace_step

# Rounding leaves smooth cells well under 1e-2 apart. This leaves room for a kink, as in ReLU.
TOLERANCE = 5e-2

# Enough for every ring of buffers to wrap, and for a second block that is partly padding.
_STEPS, _BATCH, _FEATURES = 6, 11, 16

logger = logging.getLogger(__name__)


def verify_kernel(cell: Cell, units: int, target: Target) -> None:
    """Raises `UserError` if the kernel is wrong. A pass is remembered on disk."""
    record = cache_folder() / "kernel_checks" / _fingerprint(cell, units, target)
    if record.exists():
        return
    logger.info("checking the kernel for %s, %d units, on %s", cell.name, units, target.kind)
    # A new thread is outside whatever jit, vmap or mesh the caller is tracing under.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(_disagreement, cell, units, target).result()
    if not error <= TOLERANCE:
        raise UserError(
            f"the kernel for {cell.name} with {units} units is off the XLA scan by {error:.2g} on "
            f'{target.kind}, JAX {jax.__version__}; use implementation "xla", and report this'
        )
    with contextlib.suppress(OSError), atomic_write(record) as file:  # the cache may be read-only
        file.write(f"{cell.name}, {units} units, {target.kind}: off by {error:.2g}\n".encode())


def _fingerprint(cell: Cell, units: int, target: Target) -> str:
    versions = jax.__version__, jaxlib.__version__, get_default_device().client.platform_version
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    step = trace_step(cell)
    facts = target, versions, sources, str(step), step.consts, cell.recurrent_bias, units
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _disagreement(cell: Cell, units: int, target: Target) -> float:
    """The worst relative error among values and gradients, over two trials, one each way."""
    random = np.random.default_rng(0)

    def normal(*shape: int, mean: float = 0.0, scale: float = 1.0) -> jax.Array:
        return jax.device_put(random.normal(mean, scale, (2, *shape)).astype(np.float32))

    width = cell.gates * units
    weights = Weights(
        input=normal(_FEATURES, width, scale=_FEATURES**-0.5),
        recurrent=normal(units, width, scale=0.5 * units**-0.5),
        bias=normal(width, scale=0.3),
        recurrent_bias=normal(width, scale=0.3) if cell.recurrent_bias else None,
    )
    # Positive, since some cells keep a normaliser in their state.
    state = tuple(normal(_BATCH, units, mean=0.7, scale=0.1) for _ in range(cell.states))
    primals = weights, normal(_STEPS, _BATCH, _FEATURES), state
    cotangents = normal(_STEPS, _BATCH, units), tuple(normal(_BATCH, units) for _ in state)
    lengths = _STEPS - np.arange(_BATCH) % _STEPS

    def results(name: str) -> list[np.ndarray]:
        def trial(primals: Any, cotangents: Any, reverse: jax.Array) -> Any:
            def layer(*primals: Any) -> Any:
                settings = name, cell, target, jnp.bfloat16
                outputs, final = run(*settings, *primals, lengths, reverse=reverse)
                return outputs.astype(jnp.float32), final

            values, pull_back = jax.vjp(layer, *primals)
            return layer(*primals), values, *pull_back(cotangents)  # inference has its own kernel

        groups = jax.jit(jax.vmap(trial))(primals, cotangents, np.array([False, True]))
        return [np.concatenate([*map(np.ravel, jax.tree.leaves(group))]) for group in groups]

    pairs = zip(results("kernel"), results("xla"), strict=True)
    return float(np.max([np.linalg.norm(x - y) / (np.linalg.norm(y) + 1e-20) for x, y in pairs]))
