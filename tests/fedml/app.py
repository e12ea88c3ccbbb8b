"""A user's FedML program. The YAML's `app` settings choose its parts, and what goes wrong.

It prints a line "TRACE {json}" for each thing that its parts see, and saves its final model.
"""

import copy
import itertools
import json
import os
import time
from collections import OrderedDict
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import fedml
import torch
from fedml.core import ClientTrainer, ServerAggregator
from fedml.cross_silo.server import fedml_server_manager

import fedahp_plugins as ahp
from fedahp_fedml import FedAHPRunner
from fedahp_plugins.hosting import clients
from tests.fedml import task

WHOLE = task.size(task.make_model())


def use_virtual_clock():
    """Only sleeping takes time, and it takes no real time."""
    now = [0.0]
    time.time = time.perf_counter = lambda: now[0]
    time.sleep = lambda seconds: now.__setitem__(0, now[0] + seconds)


def trace(what, **facts):
    print("TRACE", json.dumps({"what": what, **facts}), flush=True)


class PlainWeights:
    def get_model_params(self):
        return self.model.state_dict()

    def set_model_params(self, model_parameters):
        self.model.load_state_dict(model_parameters)


class Trainer(PlainWeights, ClientTrainer):
    def __init__(self, model, args):
        super().__init__(model, args)
        self.optimizer = torch.optim.SGD(model.parameters(), task.LEARNING_RATE)

    def on_before_local_training(self, train_data, device, args):
        trace("before", round=args.round_idx)

    def train(self, train_data, device, args):
        client = len(train_data) - 2
        trace("train", round=args.round_idx, client=client, size=task.size(self.model))
        before = [weight.detach().clone() for weight in self.model.parameters()]
        batches = ahp.budgeted(train_data) if args.app.get("budgeted") else train_data
        loss, steps = task.fit(self.model, batches, self.optimizer), len(batches) / len(train_data)
        trace("steps", client=client, share=steps)
        # A process's speed in cross-silo, and a client's in the simulator.
        seconds = args.app.get("seconds", {}).get(args.rank or client, 0)
        time.sleep(seconds * steps * task.size(self.model) / WHOLE)
        fault = args.app.get("faults", {}).get(f"train {args.round_idx} {client}")
        if fault == "nan":
            self.model[0].weight.data.fill_(torch.nan)
        elif client == args.app.get("saboteur"):
            for weight, old in zip(self.model.parameters(), before, strict=True):
                weight.data.lerp_(old, 21)  # twenty steps the wrong way
        elif fault == "raise":
            raise OSError("a private detail")
        elif fault == "crash":
            os._exit(9)
        elif fault == "wait":
            Path("waiting").touch()
            while not Path("go on").exists():
                time.sleep(0.05)
        return loss

    def test(self, test_data, device, args):
        on_train = self.id == 1 and len(test_data) == 3
        trace("client test", round=args.round_idx, size=task.size(self.model), on_train=on_train)
        total = 16 * len(test_data)
        return {"test_correct": total * task.accuracy(self.model, test_data), "test_total": total}


class TrainerWithoutTest(Trainer):
    test = ClientTrainer.test


class WithoutNorm:
    def get_model_params(self):
        return {name: t for name, t in self.model.state_dict().items() if name[0] != "1"}

    def set_model_params(self, model_parameters):
        self.model.load_state_dict(model_parameters, strict=False)


class LocalNormTrainer(WithoutNorm, Trainer):
    pass


class Renaming:
    """As PEFT's state dicts, whose keys are not the model's."""

    def get_model_params(self):
        return OrderedDict((f"net.{name}", t) for name, t in self.model.state_dict().items())

    def set_model_params(self, model_parameters):
        self.model.load_state_dict({name[4:]: t for name, t in model_parameters.items()})


class RenamingTrainer(Renaming, Trainer):
    pass


class PersonalTrainer(Trainer):
    """It also keeps the last download, a model of its own, and a sum for each weight."""

    def __init__(self, model, args):
        super().__init__(model, args)
        self.received, self.own = copy.deepcopy(model), copy.deepcopy(model)
        self.own_optimizer = torch.optim.SGD(self.own.parameters(), task.LEARNING_RATE)
        self.sums = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}

    def set_model_params(self, model_parameters):
        super().set_model_params(model_parameters)
        self.received.load_state_dict(model_parameters)

    def train(self, train_data, device, args):
        for name, weight in self.model.named_parameters():
            self.sums[name] += torch.ones_like(weight)
        loss = task.fit(self.own, train_data, self.own_optimizer)
        trace("own", loss=loss, size=task.size(self.own), sum=float(self.sums["4.weight"].mean()))
        return super().train(train_data, device, args)


class ListTrainer(Trainer):
    def get_model_params(self):
        return [tensor.numpy() for tensor in self.model.state_dict().values()]


class Aggregator(PlainWeights, ServerAggregator):
    def test(self, test_data, device, args):
        fault = args.app.get("faults", {}).get(f"test {args.round_idx}")
        if fault == "crash":
            os._exit(9)
        elif fault == "raise":
            raise OSError("a private detail")
        accuracy = task.accuracy(self.model, test_data)
        checksum = float(self.model[4].weight.detach().double().sum())
        size = task.size(self.model)
        trace("test", round=args.round_idx, size=size, accuracy=accuracy, checksum=checksum)
        return accuracy, None, None, None


class LocalNormAggregator(WithoutNorm, Aggregator):
    pass


class RenamingAggregator(Renaming, Aggregator):
    pass


class MedianAggregator(Aggregator):
    def aggregate(self, models):
        trace("aggregate", sizes=[size for size, _ in models])
        return OrderedDict(
            (name, torch.stack([state[name] for _, state in models]).median(0).values)
            for name in models[0][1]
        )


class ClippingAggregator(Aggregator):
    """It measures updates from its own copy of the last model."""

    def __init__(self, model, args):
        super().__init__(model, args)
        self.last = copy.deepcopy(model.state_dict())

    def on_before_aggregation(self, models):
        names = [name for name, _ in self.model.named_parameters()]
        for _, state in models:
            norm = torch.cat([(state[name] - self.last[name]).flatten() for name in names]).norm()
            trace("clip", norm=float(norm))
            for name in names:
                state[name] = self.last[name].lerp(state[name], min(1, 0.3 / float(norm)))
        return models, list(range(len(models)))

    def on_after_aggregation(self, state):
        self.last = copy.deepcopy(state)
        return state


class MomentumAggregator(Aggregator):
    """FedAvgM, with an optimizer on the aggregator's own model."""

    def __init__(self, model, args):
        super().__init__(model, args)
        self.optimizer = torch.optim.SGD(model.parameters(), 1, momentum=0.5)

    def on_after_aggregation(self, state):
        for name, weight in self.model.named_parameters():
            weight.grad = weight.detach() - state[name]
        trace("momentum", buffers=len(self.optimizer.state))
        self.optimizer.step()
        state.update((name, weight.detach()) for name, weight in self.model.named_parameters())
        return state


class PersonalAggregator(Aggregator):
    def aggregate(self, models):
        return {index: state for index, (_, state) in enumerate(models)}


class ScoreAgain:
    @ahp.hookimpl
    def on_round_end(self, run):
        run.score()


def garble_downloads(numbers):
    receive, count = ahp.Client.receive, itertools.count(1)
    ahp.Client.receive = lambda self, data: receive(
        self, data[:-1] if next(count) in numbers else data
    )


def linger(runner, seconds):
    if runner.runner.backend == "GRPC":
        runner.runner.com_manager.grpc_server.stop(seconds).wait()


def main():
    fedml.core.mlops.fetch_config = lambda *_: None  # it would call FedML's cloud
    args = fedml.init(check_env=False, should_init_logs=False)
    app = args.app
    vars(args).update(app.get("after_init", {}))  # for modes in which init itself needs more
    dataset, model = task.make_dataset(args.client_num_in_total), task.make_model()
    if app.get("lazy"):
        model[4] = torch.nn.LazyLinear(96)
    if app.get("frozen"):
        model[4].requires_grad_(False)
    if app.get("other_start"):
        model[4].weight.data += 1
    if "garble" in app:
        garble_downloads(app["garble"])
    trainer, aggregator = (
        globals()[app[part]](model, args) if part in app else None
        for part in ("trainer", "aggregator")
    )
    extras = {"plugins": [task.PruneAfter(app.get("prune_after"), app.get("ratio", 0.25))]}
    if app.get("score_again"):
        extras["plugins"].append(ScoreAgain())
    if app.get("named_batches"):
        dataset[3] = [{"image": x, "label": y} for x, y in dataset[3]]
    if app.get("example_inputs"):
        extras["example_inputs"] = (torch.zeros(1, 1, 6, 6),)
    if app.get("flow"):
        extras["algorithm_flow"] = object()
    clients._MAX_CLIENTS = 2  # so that the others are shelved
    parts = args, torch.device("cpu"), dataset, model, trainer, aggregator
    runner = fedml.FedMLRunner(*parts) if app.get("plain") else FedAHPRunner(*parts, **extras)
    if getattr(runner, "server", None):
        trace("config", **runner.server.config.model_dump())
    if app.get("virtual_clock"):
        use_virtual_clock()
    if app.get("no_lingering"):  # FedML's server sleeps for 5 s, so that its last call can end
        fedml_server_manager.time = SimpleNamespace(time=time.time, sleep=partial(linger, runner))
    runner.run()
    for report in getattr(runner, "reports", ()):
        trace("report", **asdict(report))
    torch.save(model.state_dict(), args.app["model_file"])


if __name__ == "__main__":
    main()
