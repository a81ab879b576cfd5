import pytest

from tests.cli_helpers import cli  # noqa: F401
from tests.system.linux_hidden import hide_linux


def pytest_addoption(parser):
    parser.addoption("--hide-linux", action="store_true", help="run without the calls that only Linux has")


def pytest_configure(config):
    if config.getoption("--hide-linux"):
        hide_linux(pytest.MonkeyPatch())
