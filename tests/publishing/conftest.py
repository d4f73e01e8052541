import pytest


@pytest.fixture(scope="session")
def mypy_cache(pytestconfig):
    """Reading torch's types is most of mypy's work, so the tests do it once between them."""
    return pytestconfig.rootpath / ".mypy_cache" / "plugins"
