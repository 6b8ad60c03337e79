"""What `--data` may be, and the files that each kind stands for."""

import logging
from pathlib import Path

from data_pipeline.chorales import list_chorales
from data_pipeline.downloads import DOWNLOADS, list_download
from data_pipeline.errors import DataError, nearest
from data_pipeline.files import cache_folder
from data_pipeline.listing import Entry, list_folder
from data_pipeline.manifest import MANIFEST_SUFFIXES, list_manifest

logger = logging.getLogger(__name__)

CORPUS_NAMES = ("chorales", *DOWNLOADS)
_SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")


def list_source(source: str | Path) -> list[Entry]:
    """Lists a path, or else a named corpus, which is first fetched if need be."""
    name = str(source)
    if not name.strip():
        raise DataError(f"no data was given; give a path or one of {', '.join(CORPUS_NAMES)}")
    path = Path(source).expanduser() if name.startswith("~/") else Path(source)
    if path.exists():
        if name in CORPUS_NAMES:
            logger.info("reading ./%s, not the named corpus %s", name, name)
        return _list_path(path)
    if name == "chorales" or name in DOWNLOADS:
        return _list_named(name)
    if name != path.stem:
        raise DataError(f"{path.absolute()} does not exist; check the path")
    raise DataError(f'"{name}" is neither a path nor a corpus; {nearest(name, CORPUS_NAMES)}')


def _list_named(name: str) -> list[Entry]:
    try:
        return list_chorales() if name == "chorales" else list_download(name, DOWNLOADS[name])
    except OSError as error:
        raise DataError(
            f"cannot keep {name} in {cache_folder()}: {error.strerror}; "
            "set NMP_JAX_CACHE to a writable folder with room"
        ) from None


def _list_path(path: Path) -> list[Entry]:
    if path.is_dir():
        return list_folder(path)
    suffix = path.suffix.lower()
    if suffix in MANIFEST_SUFFIXES:
        return list_manifest(path)
    if suffix in _SPREADSHEET_SUFFIXES:
        raise DataError(f'{path} is a spreadsheet; save it as "CSV UTF-8"')
    if suffix == ".zip":
        raise DataError(f"{path} is an archive; unpack it and give the folder")
    return [Entry(path.name, path)]
