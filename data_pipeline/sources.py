"""What `--data` may be, and the files that each kind stands for."""

from pathlib import Path

from data_pipeline.errors import DataError
from data_pipeline.listing import Entry, list_folder


def list_source(source: str | Path) -> list[Entry]:
    path = Path(source).expanduser()
    if path.is_dir():
        return list_folder(path)
    if path.exists():
        return [Entry(path.name, path)]
    raise DataError(f"{source} does not exist")
