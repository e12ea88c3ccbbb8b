"""The YAML section, as people write it."""

import pytest
import torch


@pytest.mark.parametrize(
    ("value", "options"),
    [
        ("", {"method": "fedahp", "seed": 3, "num_rounds": 1}),
        ("true", {"method": "fedahp"}),
        ("FedAvg", {"method": "fedavg"}),
        ("{rho-max: 0.3, r_stab: 1e-3, seed: 5}", {"rho_max": 0.3, "r_stab": 0.001, "seed": 5}),
    ],
)
def test_on(simulate, value, options):
    job = simulate(f"fedahp_args:\n  fedahp: {value}\n", comm_round=1, random_seed=3)
    assert job.status == 0
    assert job.traced("config")[0].items() >= options.items()


def test_off_or_absent_is_fedml_as_it_was(simulate):
    expected = simulate("", {"plain": True}).weights
    for section in "", "a:\n  fedahp: off", "a:\n  fedahp: {method: off}", {"method": "off"}:
        job = simulate(section)
        torch.testing.assert_close(job.weights, expected, rtol=0, atol=0)
        assert job.traced("report") == []


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ("fedahp:\n  method: fedahp", "flattens"),
        ("fedahp_args:\n  fedahp:\n  rho_max: 0.3", "['rho_max']"),
        ("fedahp_args:\n  fedhap: {}", "['fedhap']"),
        ("other_args:\n  FedAHP: {}", "'FedAHP' would be ignored"),
        ("other_args:\n  fedahp_method: stc", "'fedahp_method' would be ignored"),
        ("fedahp_args:\n  fedahp: [stc]", "not a mapping"),
        ({"bounds": "current"}, "second exchange"),
        ({"export": True}, "Name a folder"),
        ({"rho_mx": 0.3}, "Did you mean 'rho_max'"),
    ],
)
def test_a_slip_is_an_error(simulate, section, words):
    error = simulate(section).error
    assert "ConfigError" in error
    assert words in error


def test_a_file_that_fedml_skips_is_an_error(simulate, tmp_path):
    skipped = tmp_path / "skipped.yaml"
    skipped.write_text("fedahp_args:\n  fedahp: {}")
    error = simulate("", {"after_init": {"yaml_paths": [str(skipped)]}}).error
    assert "FedML has not read it" in error
    skipped.write_text("fedahp_args:\n\tfedahp: {}")
    assert "not valid YAML" in simulate("", {"after_init": {"yaml_paths": [str(skipped)]}}).error
