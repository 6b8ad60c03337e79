"""Process-wide settings, which `train` and its siblings apply before they first use JAX."""

import contextlib
import os
import shutil
import sysconfig

from data_pipeline.files import cache_folder

MOST_CPU_DEVICES = 16


def configure() -> None:
    """Turns on the compilation cache, and makes each CPU core a device.

    Small products do not spread well over cores, but the rows of a batch do. What the user has
    already chosen, in the environment or in `jax.config`, is kept.
    """
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    counted_by_flag = "device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and not counted_by_flag:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with contextlib.suppress(RuntimeError):  # too late: the caller's program has used JAX
            jax.config.update("jax_num_cpu_devices", min(cores or 1, MOST_CPU_DEVICES))


def program(name: str) -> str:
    """How to call a program of this Python environment, whether or not that is activated."""
    own = shutil.which(name, path=sysconfig.get_path("scripts"))
    return own if own and own != shutil.which(name) else name
