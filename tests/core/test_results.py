"""What a run reports, sends and stores is true, needed and safe."""

import logging
import threading

import pytest
import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_plugins.protocol.messages import UploadHeader
from fedahp_plugins.scoring import score_of
from tests import support
from tests.support import assert_same, play, trained_upload


def test_scores_after_aggregate_are_the_rounds_own_weighted_mean():
    server, clients = support.server(), {name: ahp.Client() for name in range(5)}
    server.begin_round(clients)
    server.receive(0, trained_upload(clients[0], server.send(0)))
    server.aggregate()
    for name, client in clients.items():
        assert_same(client.receive(server.send_evaluation(name)), server.model.state_dict())
        score = {"val_loss": 9.0 if name == 4 else 0.1}
        server.receive_score(name, client.send_score(score, num_examples=2 if name == 4 else 0.5))
    assert server.end_round().metrics["val_loss"] == pytest.approx(4.55)


@pytest.mark.parametrize(
    ("metrics", "score"),
    [
        ({"eval_acc": 0.8, "eval_loss": 2}, 0.8),
        ({"Val-Loss": 2}, -2),
        ({"test_accuracy": 0.8}, 0.8),
        ({"test_accuracy": 0.8, "val_loss": 2}, -2),
        ({"mean_dice": 0.7}, 0.7),
        ({"dice_loss": 0.3}, -0.3),
        ({"roc_auc": 0.9}, 0.9),
        ({"macro_f1": 0.6}, 0.6),
        ({"train_loss": 1, "accuracy_drop": 0.1, "neg_loss": 1, "score": 3}, None),
    ],
)
def test_a_metrics_name_steers_only_where_its_direction_is_certain(metrics, score):
    assert score_of(metrics, ahp.Config()) == score


@pytest.mark.parametrize(("method", "sent"), [("fedahp", None), ("fedahp-paper", 2.5)])
def test_a_gradient_norm_travels_only_if_the_method_uses_it(method, sent):
    server, client = support.server(method=method), ahp.Client()
    server.begin_round([0])
    upload = client.send(client.receive(server.send(0)), num_examples=1, grad_norm=2.5)
    assert UploadHeader.unseal(upload)[0].grad_norm == sent


def test_evaluate_cannot_damage_the_model():
    def wreck(model):
        model[0].weight.data.zero_()
        del model[1]
        return 0.5

    server, clean = support.server(), support.server()
    play(server, {0: ahp.Client()}, wreck), play(clean, {0: ahp.Client()})
    assert_same(server.model.state_dict(), clean.model.state_dict())


def test_a_run_that_never_gets_an_upload_stops_with_the_reason():
    server = support.server()

    def fail():
        server.begin_round([0])
        server.leave_out(0, "its disk is full")
        server.end_round()

    fail()
    with pytest.raises(ahp.FedAHPError, match="disk is full"):
        server.finish()
    fail()
    with pytest.raises(ahp.FedAHPError, match="disk is full"):
        fail()
    play(server, {0: ahp.Client()})
    fail(), fail(), fail()
    assert server.finish() is server.model


def test_a_run_ends_with_its_totals_also_after_a_resume(tmp_path, caplog):
    caplog.set_level(logging.INFO, "fedahp")
    runs = [lambda: support.federation(checkpoint=tmp_path / "a")] * 2
    reports = [make().round([0, 1], support.train) for make in runs]
    runs[0]().finish()
    up = sum(report.bytes_up for report in reports)
    assert caplog.messages[-1].startswith(f"2 rounds, 4 uploads: {up:,} B up")


def other_start():
    model = support.mlp()
    model[0].reset_parameters()
    return model


def test_only_the_same_job_resumes_a_checkpoint(tmp_path):
    path = tmp_path / "a"
    run = support.federation(checkpoint=path)
    run.round([0], support.train)
    assert support.server(other_start(), checkpoint=path).run.round == 1
    run.finish()
    assert support.server(checkpoint=path).run.round == 1
    tanh = support.mlp()
    tanh[1] = nn.Tanh()
    for model, options, reason in [
        (tanh, {}, "another architecture"),
        (support.mlp(), {"seed": 1}, "another seed"),
        (other_start(), {}, "finished run"),
    ]:
        with pytest.raises(ahp.UsageError, match=reason):
            support.server(model, checkpoint=path, **options)
    further = support.server(other_start(), seed=1)
    further.restore(path)
    assert_same(further.model.state_dict(), run.model.state_dict())


def test_a_save_that_fails_costs_neither_the_report_nor_the_model(tmp_path):
    run = support.federation(checkpoint=tmp_path / "a")
    (tmp_path / "a").unlink()
    (tmp_path / "a").mkdir()
    assert run.round([0], support.train).uploads == 1
    (tmp_path / "a").rmdir()
    assert "not-saved" in support.kinds(run.round([0], support.train))
    assert support.server(checkpoint=tmp_path / "a").run.round == 2


def test_a_save_keeps_permissions_and_links(tmp_path):
    server, link, target = support.server(), tmp_path / "link", tmp_path / "target"
    server.save(target)
    target.chmod(0o640)
    link.symlink_to(target)
    play(server, {0: ahp.Client()})
    server.save(link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o640)
    assert support.server(checkpoint=target).run.round == 1


def test_two_writers_leave_a_whole_checkpoint(tmp_path):
    errors = []

    def write(server):
        try:
            for _ in range(30):
                server.save(tmp_path / "a")
                server.restore(tmp_path / "a")
        except ahp.FedAHPError as error:
            errors.append(error)

    threads = [threading.Thread(target=write, args=(support.server(),)) for _ in range(2)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    assert (errors, [path.name for path in tmp_path.iterdir()]) == ([], ["a"])


def test_float64_as_the_default_type():
    torch.set_default_dtype(torch.float64)
    try:
        run = support.federation(support.mlp(600), start="seed")
        losses = [run.round([0, 1], support.train).loss for _ in range(4)]
    finally:
        torch.set_default_dtype(torch.float32)
    assert losses[-1] < losses[0]
