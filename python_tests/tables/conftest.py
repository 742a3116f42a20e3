import pytest
from support.table_fixtures import adult, model_file, pft3a  # noqa: F401


@pytest.fixture
def source(adult):  # noqa: F811
    return adult[0]


@pytest.fixture
def target(adult):  # noqa: F811
    return adult[1]


@pytest.fixture
def run_fit(pft3a):  # noqa: F811
    """A function that trains for one epoch on a file with the label `income`, and writes the file `model`."""
    return lambda path, *options: pft3a("fit", path, "--label", "income", "--out", "model", "--epochs", 1, *options)
