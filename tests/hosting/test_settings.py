from pathlib import Path

import pytest

import fedahp_plugins as ahp
from fedahp_plugins.hosting.settings import read_settings


def test_our_options_are_picked_from_the_hosts():
    given = {"lr": 1, "X_Rho-Max": "0.3", "x-seed": "", "X-Export": Path("out"), "x_wait_time": 5}
    settings = read_settings(given, "x-", ["wait-time", "unset"], seed=4)
    assert (settings.config.rho_max, settings.config.seed) == (0.3, 4)
    assert (settings.export, settings.own) == ("out", {"wait-time": 5})


@pytest.mark.parametrize("off", ["off", " OFF", False])
def test_off_hides_every_other_option(off):
    assert read_settings({"Method": off, "no_such_option": 1}) is None


@pytest.mark.parametrize(
    ("options", "words"), [({"export": 1}, "Name a folder"), ({"bounds": "current"}, "exchange")]
)
def test_what_no_host_can_serve(options, words):
    with pytest.raises(ahp.ConfigError, match=words):
        read_settings(options)
