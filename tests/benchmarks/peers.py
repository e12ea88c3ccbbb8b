"""Train a workload with another codec, on the partitions, cohorts and weights of `fedahp run`.

    pip install 'numpy<2' nncodec srrcomp bitsandbytes    # in an environment of its own
    python -m tests.benchmarks.peers fashion nncodec --up -22 --down -28 --log runs/nncodec.jsonl

Differences travel both ways. Under NNCodec and SparseLoCo each sender adds its last error to its
next message. A client that missed rounds is charged the cheaper of the missed differences and the
whole model; in the peer's favour, it then holds the exact published model. Buffers travel as
float16, unless NNCodec is given a qp for them.

SparseLoCo (arXiv 2508.15706) has no server: each site gets the other sites' uploads, and that is
what a download costs. With --down, a server codes the mean by the same recipe instead. Positions
are charged at their entropy, and there are no headers.

NVFlare's filter needs a GPU below 16 bits, so we make its calls to bitsandbytes ourselves. It sends
the whole model down.
"""

import argparse
import contextlib
import io
import json
import math
import time
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

import torch

from fedahp_plugins import RoundReport
from fedahp_plugins.lab.experiment import workload
from fedahp_plugins.lab.logs import read_runs
from fedahp_plugins.lab.task import Task
from fedahp_plugins.policies.run_log import LOG_FORMAT

CHUNK = 4096
STATISTICS = ("running_mean", "running_var")


def nncodec(tensors, qp, options=None, history=None):
    """A difference comes with the `options`, and with the `history` of its sender."""
    from nncodec import nnc
    from nncodec.framework.applications.utils import sparsification

    arrays = {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}
    qp, tools = int(qp), {}
    with contextlib.redirect_stdout(io.StringIO()):
        if options:
            if options.sparsity:
                arrays = sparsification.apply_unstruct_spars_v2(qp, arrays, options.sparsity)
            if options.row_gain:
                arrays = sparsification.apply_struct_spars_v2(arrays, options.row_gain)
            if options.buffers:
                statistics = [name for name in arrays if name.endswith(STATISTICS)]
                tools["qp_per_tensor"] = dict.fromkeys(statistics, int(options.buffers))
            if options.contexts:
                for key in "parameters", "put_node_depth", "parameter_id", "device_id":
                    history.setdefault(key, 0 if key == "device_id" else {})
                tools |= {"tca": True, "compress_differences": True, "approx_param_base": history}
            tools["row_skipping"] = bool(options.row_gain)
        stream = nnc.compress(
            arrays,
            None,
            qp=qp,
            nonweight_qp=qp - int(options.finer if options else 16),
            use_dq=not (options and options.uniform),
            return_bitstream=True,
            **tools,
        )
        length, base = len(stream), tools.get("approx_param_base")
        decoded = nnc.decompress(stream, approx_param_base=base, update_base_param=bool(base))
    zeros = {name: 0 * array for name, array in arrays.items()}  # such tensors are left out
    decoded = {name: torch.from_numpy(array).float() for name, array in (zeros | decoded).items()}
    return {name: decoded[name].view(t.shape) for name, t in tensors.items()}, length


def sparseloco(tensors, percent):
    """The largest entries of each chunk at 2 bits: a sign, and one of a tensor's two sizes."""
    decoded, bits = {}, 0
    for name, tensor in tensors.items():
        flat, picked, start = tensor.flatten(), [], 0
        for chunk in flat.split(CHUNK):
            count = math.ceil(len(chunk) * percent / 100)
            picked.append(start + chunk.abs().topk(count, sorted=False).indices)
            start += len(chunk)
            bits += math.log2(math.comb(len(chunk), count)) + 2 * count
        places = torch.cat(picked)
        sizes = flat[places].abs()
        large = sizes > sizes.mean()
        for _ in range(5):  # Lloyd's algorithm
            low, high = sizes[~large].mean().nan_to_num(), sizes[large].mean().nan_to_num()
            rounded, large = torch.where(large, high, low), sizes > (low + high) / 2
        values = rounded * flat[places].sign()
        decoded[name] = torch.zeros_like(flat).index_put((places,), values).view(tensor.shape)
        bits += 2 * 16
    return decoded, math.ceil(bits / 8)


def eden(tensors, bits):
    from srrcomp import Eden

    codec, flat = Eden(gpuacctype="torch"), torch.cat([t.flatten() for t in tensors.values()])
    parts = codec.compress(flat, int(bits), int(torch.randint(2**31, ())))
    length = sum(part["packed_bins"].nbytes + 12 for part in parts)  # and scale, seed and size
    pieces = codec.decompress(parts).split([t.numel() for t in tensors.values()])
    return {n: p.view(t.shape) for (n, t), p in zip(tensors.items(), pieces, strict=True)}, length


def nvflare(tensors, bits):
    from bitsandbytes import functional

    decoded, length = {}, 0
    for name, tensor in tensors.items():
        if bits == 4:
            packed, state = functional.quantize_4bit(tensor.contiguous(), quant_type="nf4")
            decoded[name] = functional.dequantize_4bit(packed, state).view(tensor.shape)
        else:
            packed, state = functional.quantize_blockwise(tensor.contiguous())
            decoded[name] = functional.dequantize_blockwise(packed, state)
        length += packed.nbytes + state.absmax.nbytes
    return decoded, length


PEERS = {"nncodec": nncodec, "sparseloco": sparseloco, "eden": eden, "nvflare": nvflare}


class Sender:
    """One party's differences, and what it remembers between them."""

    def __init__(self, options, setting):
        self.options, self.setting, self.errors, self.history = options, setting, {}, {}

    def send(self, tensors):
        code, decay = PEERS[self.options.peer], self.options.decay
        owed = {name: t + decay * self.errors.get(name, 0) for name, t in tensors.items()}
        state = (self.options, self.history) if code is nncodec else ()
        decoded, length = code(owed, self.setting, *state)
        if code in (nncodec, sparseloco):  # EDEN is unbiased, and is used without
            self.errors = {name: owed[name] - decoded[name] for name in owed}
        return decoded, length


class Publisher:
    """The server's side: the model as clients get it, and what each download costs."""

    def __init__(self, options, weights):
        self.options, self.code, self.exact = options, PEERS[options.peer], weights
        self.sender = Sender(options, options.down)
        self.weights, self.whole = self.in_whole(weights)
        if options.free_start:
            self.weights = weights
        self.patches, self.last_seen = [], {}

    def in_whole(self, weights):
        if self.code is sparseloco:
            rounded = {name: weight.half().float() for name, weight in weights.items()}
            return rounded, 2 * sum(weight.numel() for weight in weights.values())
        return self.code(weights, self.options.first or self.options.down)

    def charge(self, client):
        seen = self.last_seen.get(client, 0 if self.options.free_start else None)
        self.last_seen[client] = len(self.patches)
        if seen is None or (self.code is nvflare and self.patches):
            return self.whole
        return min(
            sum(length - own.get(client, 0) for length, own in self.patches[seen:]), self.whole
        )

    def step(self, mean, lengths):
        """`lengths` are those of the round's uploads, by client."""
        if self.code is nvflare:
            self.exact = {name: weight + mean[name] for name, weight in self.exact.items()}
            self.weights = nvflare(self.exact, self.options.down)[0]
            self.patches.append((self.whole, {}))
            return
        patch = {name: self.options.server_lr * tensor for name, tensor in mean.items()}
        if self.options.down is None:
            self.patches.append((sum(lengths.values()), lengths))
        else:
            patch, length = self.sender.send(patch)
            self.patches.append((length, {}))
        self.weights = {name: weight + patch[name] for name, weight in self.weights.items()}
        if self.code is nncodec and len(self.patches) % 5 == 0:
            self.whole = self.in_whole(self.weights)[1]


def usable(weights):
    """Rounding can take a variance below zero."""
    return {n: w.abs() if n.endswith("running_var") else w for n, w in weights.items()}


def train(task, options):
    """A report for each round."""
    model, local = task.make_model(), task.make_model()
    weights = {name: p.detach().clone() for name, p in model.named_parameters()}
    if options.buffers:
        weights |= {n: b.clone() for n, b in model.named_buffers() if n.endswith(STATISTICS)}
    server, senders = Publisher(options, weights), defaultdict(lambda: Sender(options, options.up))
    uncoded = {name: b.shape for name, b in model.named_buffers() if name not in weights}
    buffer_bytes = 2 * sum(shape.numel() for shape in uncoded.values())
    size = sum(tensor.numel() for tensor in model.state_dict().values())
    for number in range(1, task.experiment.rounds + 1):
        shards = {client: task.shard(client) for client in task.cohort(number)}
        total, lengths, bytes_down = sum(map(len, shards.values())), {}, 0
        mean = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        buffers = {name: torch.zeros(shape) for name, shape in uncoded.items()}
        for client, shard in shards.items():
            bytes_down += server.charge(client) + buffer_bytes
            local.load_state_dict(model.state_dict() | usable(server.weights))
            task.trainer.train(local, shard, client, number)
            trained = local.state_dict()
            delta = {name: trained[name] - weight for name, weight in server.weights.items()}
            decoded, lengths[client] = senders[client].send(delta)
            for name, running in (mean | buffers).items():
                running.add_(decoded.get(name, trained[name]), alpha=len(shard) / total)
        bytes_up = sum(lengths.values()) + buffer_bytes * len(shards)
        server.step(mean, lengths)
        model.load_state_dict(usable(server.weights) | buffers)
        yield RoundReport(
            round=number,
            bytes_up=bytes_up,
            bytes_down=bytes_down,
            bytes_float32=8 * size * len(shards),
            uploads=len(shards),
            loss=None,
            metrics=task.evaluate(model, number),
            parameters=sum(weight.numel() for weight in model.parameters()),
            flops=None,
            seconds=0.0,
            server_seconds=0.0,
            train_seconds=0.0,
            events=(),
        )


def write_log(path, config, reports):
    """As a run log, so that `fedahp report` shows a peer beside our runs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", buffering=1) as file:
        start = {"record": "start", "format": LOG_FORMAT, "round": 0, "config": config}
        print(json.dumps(start), file=file)
        for report in reports:
            print(json.dumps({"record": "round"} | asdict(report)), file=file)


def time_one_way(task, code, setting):
    """Processor seconds to code and decode one real update."""
    model = task.make_model()
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    task.trainer.train(model, task.shard(0), 0, 1)
    delta = {name: p.detach() - before[name] for name, p in model.named_parameters()}
    code({"warm-up": torch.ones(64, 64)}, setting)
    start = time.process_time()
    length = code(delta, setting)[1]
    return {"seconds": time.process_time() - start, "bytes": length}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workload")
    add("peer", choices=PEERS)
    add("--up", type=float, required=True, help="NNCodec's qp, SparseLoCo's percentage, or bits")
    add("--down", type=float)
    add("--first", type=int, help="for a whole model; default: as --down")
    add("--free-start", action="store_true", help="clients hold the exact initial weights")
    add("--decay", type=float, default=1, help="of the errors; SparseLoCo's paper has 0.95")
    add("--server-lr", type=float, default=1)
    add("--sparsity", type=float, default=0, help="NNCodec: the least share of zeros")
    add("--row-gain", type=float, default=0, help="NNCodec: drop rows below this times the mean")
    add("--contexts", action="store_true", help="NNCodec: temporal context adaptation")
    add("--uniform", action="store_true", help="NNCodec: no trellis, as in its federated defaults")
    add("--finer", type=int, default=16, help="NNCodec: how much lower the qp of vectors is")
    add("--buffers", type=int, help="NNCodec: the qp of running statistics")
    add("--seed", type=int, default=0)
    add("--log", type=Path, help="a new file; without it, one upload is timed")
    add("changes", nargs="*", metavar="OPTION=VALUE", help="to the workload")
    options = parser.parse_intermixed_args()
    if options.down is None and options.peer != "sparseloco":
        parser.error(f"{options.peer} needs --down")
    torch.set_num_threads(1)
    changes = dict(change.split("=") for change in options.changes)
    task = Task(workload(options.workload, **changes), options.seed, "cpu")
    if options.log is None:
        print(json.dumps(time_one_way(task, PEERS[options.peer], options.up)))
        return
    settings = {
        name: value
        for name, value in vars(options).items()
        if value != parser.get_default(name) and name not in ("workload", "peer", "log", "changes")
    }
    config = {"method": options.peer} | settings | task.experiment.model_dump()
    write_log(options.log, config, train(task, options))
    print(json.dumps(read_runs([options.log])[0].totals()))


if __name__ == "__main__":
    main()
