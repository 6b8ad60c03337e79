"""Where caches live, and how files are written so that a crash leaves no half of one."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs


def cache_folder() -> Path:
    """`$NMP_JAX_CACHE`, or the user's cache folder. Anything in it can be made again."""
    return Path(os.environ.get("NMP_JAX_CACHE") or platformdirs.user_cache_dir("nmp_jax"))


@contextlib.contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Opens a hidden file that takes the place of `path` once it is whole.

    A `durable` one is on the disk by then, so that it also survives a power cut.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # name the file that the user knows of
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
