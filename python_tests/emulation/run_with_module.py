"""Usage: `run_with_module.py MODULE_PATH [pytest arguments]`. Runs pytest with that module as `pft3a_fast._native`."""

import importlib.util
import sys

import pytest

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("pft3a_fast._native", sys.argv[1])
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    sys.exit(pytest.main(sys.argv[2:]))
