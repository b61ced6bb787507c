import pytest


@pytest.fixture
def store_kind():
    """The default store, which needs nothing installed."""
    return "embedded"
