import subprocess
import sys

import pytest

import fedahp_plugins as ahp


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"rho_mx": 0.3}, "Did you mean 'rho_max'"),
        ({"rounds": 3}, "Did you mean 'num_rounds'"),
        ({"method": "fedavgg"}, "Did you mean 'fedavg'"),
        ({"rho_max": 1.5}, "'rho_max' cannot be 1.5: it should be less than 1"),
        ({"rho_min": 0.9}, "above rho_max"),
        ({"alpha": float("nan")}, "'alpha'"),
        ({"seed": True}, "'seed'"),
        ({"patience": 2.5}, "'patience'"),
        ({"metric": "hit_rate"}, "metric_goal"),
        ({"bounds": "now"}, "'previous' or 'current'"),
        ({"method": "stc", "codec": True}, "own downloads"),
    ],
)
def test_a_wrong_option_says_what_is_right(options, said):
    with pytest.raises(ahp.ConfigError, match=said):
        ahp.Config(**options)


def test_a_hosts_settings_are_read_as_users_type_them():
    typed = {
        "FedAHP_Rho-Max": "0.3",
        "fedahp-method": " FedAHP_Paper",
        "fedahp-codec": "True",
        "lr": 1,
    }
    typed["fedahp-local-keys"] = "bn*, head.*,"
    assert (
        ahp.Config.from_mapping(typed, "fedahp-", num_rounds=5).model_dump()
        == ahp.Config(
            method="fedahp-paper",
            rho_max=0.3,
            codec=True,
            num_rounds=5,
            local_keys=["bn*", "head.*"],
        ).model_dump()
    )


def test_defaults_follow_the_method():
    config = ahp.Config(seed=3)
    paper = config.replace(method="fedahp-paper")
    assert (config.codec, config.guard) == (True, True)
    assert (paper.codec, paper.guard, paper.rho_max, paper.seed) == (False, False, 0.5, 3)


def test_a_client_imports_nothing_that_only_a_server_needs():
    script = """
import sys, fedahp_plugins as ahp
assert "torch" not in sys.modules
ahp.Client()._plugins.require(["prefix", "codec"]), ahp.load_state_dict
print({"torch_pruning", "torch.utils.flop_counter", "pydantic", "torchvision"} & {*sys.modules})
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
