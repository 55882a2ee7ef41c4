import pytest

from maxjax import models
from tests.language import tiny


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def model(folder):
    return models.load(folder, cache_tokens=512)
