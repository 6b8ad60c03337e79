"""Checks on where a command writes, made before any work."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from data_pipeline.errors import UserError
from data_pipeline.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")


def check_new(outputs: Sequence[Path], inputs: Iterable[Path], overwrite: bool) -> None:
    """No output may be an input or another output, nor exist unless `overwrite`."""
    taken = set(map(identity, inputs))
    if len(set(map(identity, outputs))) < len(outputs):
        raise UserError(f"{outputs[-1]} is given for two outputs; give two paths")
    for path in outputs:
        if identity(path) in taken:
            raise UserError(f"writing {path} would replace an input; give another output")
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is a folder, pipe or device; give a file as the output")
        if not overwrite and path.exists() and path.stat().st_size:
            raise UserError(f"{path} exists; give another output, or add --overwrite")


def identity(path: Path) -> object:
    """The same for all names of one file, through links and in any letter case."""
    return (
        (status.st_dev, status.st_ino)
        if path.exists() and (status := path.stat())
        else path.resolve()
    )


def check_picture(path: Path) -> Path:
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise UserError(f"the picture {path} should end in {' or '.join(PICTURE_SUFFIXES)}")
    return path


def save_picture(figure: "Figure", path: Path) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
