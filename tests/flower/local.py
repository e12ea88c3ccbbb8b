"""Flower's own apps, strategies and messages in one process, with small apps of both APIs."""

import threading
import uuid
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, serde
from flwr.common.constant import ErrorCode
from flwr.server import ServerConfig
from flwr.server.compat import start_grid
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from torch import nn
from torch.nn.functional import cross_entropy

import fedahp_plugins as ahp
from fedahp_flower import FedAHPStrategy, fedahp_mod

INPUTS = (torch.ones(2, 20),)
#: FedAvg's own arithmetic: float32 both ways, and no trigger.
EXACT = {"fedahp-method": "fedavg"}


@dataclass
class Node:
    app: ClientApp
    context: Context
    #: Rounds in which its training reply does not come in time.
    late_in: set = field(default_factory=set)


class LocalGrid(Grid):
    """Everything crosses it as protobuf, as it would cross a socket."""

    def __init__(self, apps, run_config=None):
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        self.nodes, self.sent, self.bytes = {}, [], defaultdict(int)
        self.on_reply = lambda reply: reply
        self._run_config, self._replies, self._lock = run_config or {}, {}, threading.Lock()
        self._count = len(apps)
        for partition, app in enumerate(apps):
            self.join(app, {"partition-id": partition})

    def join(self, app, node_config):
        node_id = uuid.uuid4().int >> 66
        node_config = node_config | {"num-partitions": self._count}
        self.nodes[node_id] = Node(
            app, Context(1, node_id, node_config, RecordDict(), self._run_config)
        )

    def node_id(self, partition):
        return next(
            node_id
            for node_id, node in self.nodes.items()
            if node.context.node_config["partition-id"] == partition
        )

    @property
    def downloads(self):
        """The messages that carried a model."""
        return [message for message in self.sent if message.content.array_records]

    @property
    def run(self):
        return Run.create_empty(1)

    def set_run(self, run):
        raise NotImplementedError

    def create_message(self, content, message_type, dst_node_id, group_id, ttl=None):
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        ids = []
        for message in messages:
            ids.append(uuid.uuid4().hex)
            message.metadata.__dict__["_message_id"] = ids[-1]
            with self._lock:
                self.sent.append(message)
                self._replies[ids[-1]] = self._deliver(self._cross(message))
        return ids

    def pull_messages(self, message_ids):
        return [reply for key in message_ids if (reply := self._replies.pop(key))]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))

    def _deliver(self, message):
        node = self.nodes[message.metadata.dst_node_id]
        late = message.metadata.message_type == "train" and round_of(message) in node.late_in
        try:
            reply = node.app(message, node.context)
        except Exception as error:
            reason = f"{type(error)}:<'{error}'>"
            reply = Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
        node.context = serde.context_from_proto(serde.context_to_proto(node.context))
        return None if late else self.on_reply(self._cross(reply))

    def _cross(self, message):
        proto = serde.message_to_proto(message)
        self.bytes[message.metadata.message_type] += proto.ByteSize()
        return serde.message_from_proto(proto)


def round_of(message):
    rounds = [record.get("server-round") for record in message.content.config_records.values()]
    return next(filter(None, rounds), None)


class Prune:
    """A plugin that prunes after the given rounds."""

    name = "prune-at"

    def __init__(self, *rounds, ratio=0.25):
        self._rounds, self._ratio = rounds, ratio

    @ahp.hookimpl
    def on_round_end(self, run):
        if run.round in self._rounds:
            run.prune(self._ratio)


def mlp(*middle):
    torch.manual_seed(0)
    middle = middle or (nn.ReLU(),)
    return nn.Sequential(
        nn.Linear(20, 128), *middle, nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 4)
    )


def batch_norm_mlp():
    return mlp(nn.BatchNorm1d(128), nn.ReLU())


def data(client):
    noise = torch.Generator().manual_seed(client)
    inputs = torch.randn(48 + 16 * client, 20, generator=noise)
    return inputs, inputs[:, :4].argmax(1)


def fit(model, client):
    inputs, labels = data(client)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.2)
    for batch in torch.arange(len(labels)).split(16):
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs[batch]), labels[batch])
        loss.backward()
        optimizer.step()
    return len(labels), loss.item()


@torch.no_grad()
def score(model, client=20):
    inputs, labels = data(client)
    logits = model.eval()(inputs)
    accuracy = (logits.argmax(1) == labels).float().mean().item()
    return {"accuracy": accuracy, "loss": cross_entropy(logits, labels).item()}


def loaded(make_model, state):
    model = make_model()
    model.load_state_dict(state)
    return model


@dataclass
class Outcome:
    strategy: object
    #: By round, as the app's own `evaluate_fn` last got them.
    states: dict
    train_metrics: dict
    evaluate_metrics: dict
    result: object


class App:
    """What the two APIs' apps share. `spy(client, round, model, config)` runs before training."""

    def __init__(self, make_model=mlp, load=nn.Module.load_state_dict, spy=None):
        self.make_model, self._load, self._spy = make_model, load, spy
        #: The round of each call of `evaluate_fn`.
        self.evaluated = []
        #: Whether `FedAHPStrategy` gets the model.
        self.has_model = True

    def grid(self, count=3, mods=(fedahp_mod,), run_config=None):
        return LocalGrid([self.client(list(mods))] * count, run_config)

    def _model(self, state):
        model = self.make_model()
        self._load(model, state)
        return model

    def _fit(self, state, client, config):
        model = self._model(state)
        if self._spy:
            self._spy(client, config["server-round"], model, config)
        return model, *fit(model, client)

    def _wrap(self, strategy, options, plugins):
        if options is None:
            return strategy
        if not self.has_model:
            return FedAHPStrategy(strategy, run_config=options, plugins=plugins)
        return FedAHPStrategy(strategy, self.make_model(), INPUTS, options, plugins)


class MessageApp(App):
    from flwr.serverapp import strategy as strategies

    def client(self, mods):
        app = ClientApp(mods=mods)

        @app.train()
        def train(message, context):
            state = message.content["arrays"].to_torch_state_dict()
            client = context.node_config["partition-id"]
            model, count, loss = self._fit(state, client, message.content["config"])
            metrics = MetricRecord({"num-examples": count, "train_loss": loss})
            content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
            return Message(content, reply_to=message)

        @app.evaluate()
        def evaluate(message, context):
            model = self._model(message.content["arrays"].to_torch_state_dict())
            metrics = score(model, 10 + context.node_config["partition-id"]) | {"num-examples": 9}
            return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)

        return app

    def run(
        self, grid, options, rounds=3, kind=None, plugins=(), central=True, start=None, **settings
    ):
        """With `options` None, the strategy is not wrapped."""
        states = {}

        def evaluate(number, arrays):
            self.evaluated.append(number)
            states[number] = arrays.to_torch_state_dict()
            return MetricRecord(score(loaded(self.make_model, states[number]))) if central else None

        strategy = self._wrap((kind or self.strategies.FedAvg)(**settings), options, plugins)
        initial = ArrayRecord(start or self.make_model().state_dict())
        result = strategy.start(grid, initial, rounds, evaluate_fn=evaluate)
        metrics = result.train_metrics_clientapp, result.evaluate_metrics_clientapp
        return Outcome(strategy, states, *metrics, result)


class LegacyApp(App):
    from flwr.server import strategy as strategies

    def client(self, mods):
        app = self

        class Client(NumPyClient):
            def __init__(self, client):
                self.client = client

            def get_parameters(self, config):
                return as_list(app.make_model().state_dict())

            def fit(self, parameters, config):
                model, count, loss = app._fit(app.named(parameters), self.client, config)
                return as_list(model.state_dict()), count, {"train_loss": loss}

            def evaluate(self, parameters, config):
                metrics = score(app._model(app.named(parameters)), 10 + self.client)
                return metrics.pop("loss"), 9, metrics

        return ClientApp(
            lambda context: Client(context.node_config["partition-id"]).to_client(), mods
        )

    def named(self, arrays):
        keys = self.make_model().state_dict()
        return {key: torch.tensor(array) for key, array in zip(keys, arrays, strict=True)}

    def run(
        self, grid, options, rounds=3, kind=None, plugins=(), central=True, start=None, **settings
    ):
        states = {}

        def evaluate(number, arrays, _):
            self.evaluated.append(number)
            states[number] = self.named(arrays)
            metrics = score(loaded(self.make_model, states[number]))
            return (metrics.pop("loss"), metrics) if central else None

        initial = ndarrays_to_parameters(as_list(start or self.make_model().state_dict()))
        defaults = {
            "initial_parameters": initial,
            "evaluate_fn": evaluate,
            "on_fit_config_fn": lambda number: {"server-round": number},
            "fit_metrics_aggregation_fn": weighted_mean,
            "evaluate_metrics_aggregation_fn": weighted_mean,
        }
        strategy = (kind or self.strategies.FedAvg)(**defaults | settings)
        options = None if options is None else {"num-server-rounds": rounds} | options
        strategy = self._wrap(strategy, options, plugins)
        history = self.serve(grid, strategy, rounds)
        metrics = map(by_round, (history.metrics_distributed_fit, history.metrics_distributed))
        return Outcome(strategy, states, *metrics, history)

    def serve(self, grid, strategy, rounds):
        return start_grid(grid=grid, strategy=strategy, config=ServerConfig(rounds))


def as_list(state):
    return [tensor.numpy() for tensor in state.values()]


def weighted_mean(results):
    total = sum(count for count, _ in results)
    return {key: sum(n * m[key] for n, m in results) / total for key in results[0][1]}


def by_round(series):
    rounds = defaultdict(dict)
    for name, values in series.items():
        for number, value in values:
            rounds[number][name] = value
    return rounds


def editing(edit):
    """A mod that lets `edit(content, partition, received arrays)` change a training reply."""

    def mod(message, context, call_next):
        received = next(iter(message.content.array_records.values()), ArrayRecord()).copy()
        reply = call_next(message, context)
        if message.metadata.message_type == "train":
            edit(reply.content, context.node_config["partition-id"], received)
        return reply

    return mod


def set_weight(content, weight):
    """In a reply of either API."""
    for record in content.metric_records.values():
        for key in {"num-examples", "num_examples"} & {*record}:
            record[key] = weight


def change_arrays(content, change):
    """In a reply of either API: `change` gets and gives a state dict."""
    ((key, record),) = content.array_records.items()
    content[key] = ArrayRecord(change(record.to_torch_state_dict()))


def assert_same_run(ours, stock, tolerance=2e-5):
    torch.testing.assert_close(ours.states, stock.states, check_dtype=False, rtol=0, atol=tolerance)
