from collections import defaultdict

import pytest

from benchmarks import report

RESULTS = pytest.StashKey()


@pytest.fixture
def results(request):
    """The results so far, by their settings."""
    return request.config.stash.setdefault(RESULTS, defaultdict(list))


@pytest.hookimpl(wrapper=True, tryfirst=True)  # Around all other summaries, so that the ratios come last.
def pytest_terminal_summary(terminalreporter, config):
    outcome = yield
    for settings, results in config.stash.get(RESULTS, {}).items():
        report.write(config.rootpath / "build" / f"{settings.device.type}-{settings.precision}.json", results, settings)
        terminalreporter.section("speed beside the fastest PyTorch")
        terminalreporter.line(report.table(results, settings))
    return outcome
