import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _optimized():
    """Unlike other tests, these run for longer than they compile."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
