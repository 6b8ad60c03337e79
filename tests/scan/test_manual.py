import pytest

from nmp_jax.scan import JAX_HAS_KERNEL
from tests.scan.support import manual_examples


@pytest.mark.kernel
def test_the_manuals_examples_run():
    names = {}
    for example in manual_examples():
        exec(example, names)
    assert names["outputs"].shape == (20, 4, 200)
    assert ("mosaic_gpu" in names["program"]) == JAX_HAS_KERNEL
