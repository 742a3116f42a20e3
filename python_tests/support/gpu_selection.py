"""The pytest plugin of scripts/check_gpu.sh: keeps the tests that need a GPU, and skips what lacks a package."""

import os

import pytest

missing = set()


def needs_gpu(item):
    return item.get_closest_marker("gpu") is not None


def pytest_collection_modifyitems(items):
    chosen = list(filter(needs_gpu, items))
    if os.environ.get("DEVICE") == "cpu":  # the same tests' variants for the CPU
        functions = {item.function for item in chosen}
        chosen = [item for item in items if item.function in functions]
    items[:] = chosen


def skip_if_package_is_missing(report, call):
    error = call.excinfo and call.excinfo.value
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__ or error.__context__
    if error and error.name and not error.name.startswith("pft3a_fast"):
        missing.add(error.name)
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"needs {error.name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return skip_if_package_is_missing(report, report.call)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    return skip_if_package_is_missing((yield), call)


def pytest_terminal_summary(terminalreporter):
    if missing:
        terminalreporter.write_line(f"Some tests were skipped for want of: {', '.join(sorted(missing))}")
