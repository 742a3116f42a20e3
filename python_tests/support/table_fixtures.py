from importlib import resources

import pandas as pd
import pytest

from pft3a_fast.cli import main


@pytest.fixture(scope="session")
def adult():
    """A source of people without a degree, and a target of graduates, who have a higher prior of high income."""
    table = pd.read_csv(resources.files("pft3a_fast") / "data/adult.csv.gz")
    is_graduate = table.pop("education-num") >= 13
    source = table[~is_graduate].head(4000).reset_index(drop=True)
    target = table[is_graduate].head(3000).reset_index(drop=True)
    return source, target


@pytest.fixture(scope="session")
def model_file(adult, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    source_path = directory / "source.csv"
    model_path = directory / "model"
    adult[0].to_csv(source_path, index=False)
    main(["fit", str(source_path), "--label", "income", "--out", str(model_path), "--epochs", "4"])
    return model_path


@pytest.fixture
def pft3a(tmp_path, monkeypatch, capsys):
    """A function that runs the command in an empty working directory, and returns its stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return "".join(capsys.readouterr())

    return run_command
