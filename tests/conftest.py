import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps tests, and the commands that they start, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NMP_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def reference_files():
    """The folder with the real corpora (`data/`) and the odd MIDI files (`midi_cases/`)."""
    if not os.environ.get("NMP_JAX_TEST_FILES"):
        pytest.skip("set NMP_JAX_TEST_FILES to a folder with data/ and midi_cases/")
    return Path(os.environ["NMP_JAX_TEST_FILES"]).resolve()
