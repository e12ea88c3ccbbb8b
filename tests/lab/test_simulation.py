"""What the lab's clients hold."""

from fedahp_plugins import Config
from fedahp_plugins.lab.experiment import workload
from fedahp_plugins.lab.simulation import simulate
from fedahp_plugins.lab.task import Task


def digits(rounds):
    return Task(workload("digits", rounds=rounds, clients=3, cohort=3), seed=0, device="cpu")


def test_a_held_start_does_not_travel():
    sent, held = (simulate(digits(1), Config(start=start), cores=1) for start in ("send", "held"))
    assert held.bytes_down < sent.bytes_down / 2


def test_with_local_layers_the_sites_models_are_scored_and_saved(tmp_path):
    task = digits(6)
    head = list(task.make_model().state_dict())[-2:]
    summary = simulate(task, Config(local_keys=head), tmp_path, cores=1)
    assert summary.final_accuracy > 0.5
    assert sorted(p.parent.name for p in tmp_path.rglob("model.safetensors")) == [
        f"client-{client}" for client in range(3)
    ]
