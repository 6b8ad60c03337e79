"""Process-wide settings, which `train` and its siblings apply before they first use JAX."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.files import cache_folder

MOST_CPU_DEVICES = 16


def configure() -> None:
    """Turns on the compilation cache, and makes each CPU core a device.

    Small products do not spread well over cores, but the rows of a batch do. What the user has
    already chosen, in the environment or in `jax.config`, is kept.
    """
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(_compilation_cache()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    counted_by_flag = "device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and not counted_by_flag:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with contextlib.suppress(RuntimeError):  # too late: the caller's program has used JAX
            jax.config.update("jax_num_cpu_devices", min(cores or 1, MOST_CPU_DEVICES))


def _compilation_cache() -> Path:
    """One that cannot be written only costs time."""
    folder = cache_folder() / "compiled"
    warnings.filterwarnings("ignore", "Error .* compilation cache entry .*: (OS|Permission)Error")
    with contextlib.suppress(OSError):  # a full disk leaves empty entries, which JAX never mends
        for entry in os.scandir(folder):
            if entry.name.endswith("-cache") and not entry.stat().st_size:
                Path(entry).unlink()
    return folder


def join_hosts(coordinator: str | None, hosts: int | None, index: int | None) -> None:
    """Connects to the other hosts of a run. With `coordinator="auto"`, JAX asks the cluster."""
    explicit = coordinator and ":" in coordinator and hosts and index is not None and index < hosts
    if coordinator != "auto" and not explicit:
        raise UserError(
            "several hosts need --coordinator=HOST:PORT, --hosts=N and a --host_index below N"
        )
    configure()
    import jax

    if coordinator == "auto":
        jax.distributed.initialize()
        return
    on_loopback = str(coordinator).startswith(
        ("127.", "localhost:")
    )  # then it listens nowhere else
    jax.distributed.initialize(
        coordinator,
        hosts,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if on_loopback else None,
    )


@contextlib.contextmanager
def on_every_host() -> Iterator[None]:
    """If what is inside fails on one host, it fails on all, and none is left waiting."""
    if "jax" not in sys.modules or not sys.modules["jax"].distributed.is_initialized():
        yield
        return
    from jax.experimental.multihost_utils import process_allgather

    failed = True
    try:
        yield
        failed = False
    finally:
        failures = process_allgather(failed)
    if failures.any():
        raise UserError(f"host {failures.argmax()} cannot start the run; its log says why")


@contextlib.contextmanager
def explaining_memory(mend: str) -> Iterator[None]:
    """Turns a device's running out of memory into one line."""
    import jax

    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(f"the device is out of memory; {mend}") from error
