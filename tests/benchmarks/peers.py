"""Train a workload with another codec, on the partitions, cohorts and weights of `fedahp run`.

    pip install 'numpy<2' nncodec srrcomp bitsandbytes    # in an environment of its own
    python -m tests.benchmarks.peers fashion nncodec --up -22 --down -28 --log runs/nncodec.jsonl

Differences travel both ways, and under NNCodec each sender adds its last error to its next
message. A client that missed rounds is charged the cheaper of the missed differences and the whole
model. In the peer's favour, it then holds the exact published model, and buffers travel as float16.
NVFlare's filter needs a GPU below 16 bits, so we make its calls to bitsandbytes ourselves. It sends
the whole model down.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import torch

from fedahp_plugins import RoundReport
from fedahp_plugins.lab.experiment import workload
from fedahp_plugins.lab.logs import read_runs
from fedahp_plugins.lab.task import Task
from fedahp_plugins.policies.run_log import LOG_FORMAT


def nncodec(tensors, qp):
    from nncodec import nnc

    arrays = {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}
    with tempfile.NamedTemporaryFile() as file, contextlib.redirect_stdout(io.StringIO()):
        stream = nnc.compress(
            arrays,
            file.name,
            qp=int(qp),
            nonweight_qp=int(qp) - 16,
            use_dq=True,
            return_bitstream=True,
        )
        length, decoded = len(stream), nnc.decompress(stream)
    return {
        name: torch.from_numpy(decoded[name]).view(t.shape) for name, t in tensors.items()
    }, length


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


def with_feedback(code, tensors, errors, setting):
    owed = {name: tensor + errors.get(name, 0) for name, tensor in tensors.items()}
    decoded, length = code(owed, setting)
    if code is nncodec:  # EDEN is unbiased, and is used without
        errors.update({name: owed[name] - decoded[name] for name in owed})
    return decoded, length


class Publisher:
    """The server's side: the model as clients get it, and what each download costs."""

    def __init__(self, code, weights, down, first):
        self.code, self.down, self.first, self.exact = code, down, first, weights
        self.weights, self.whole = code(weights, first)
        self.patches, self.last_seen, self.error = [], {}, {}

    def charge(self, client):
        seen, self.last_seen[client] = self.last_seen.get(client), len(self.patches)
        patched = seen is not None and self.code is not nvflare
        return min(sum(self.patches[seen:]), self.whole) if patched else self.whole

    def step(self, mean):
        if self.code is nvflare:
            self.exact = {name: weight + mean[name] for name, weight in self.exact.items()}
            self.weights = nvflare(self.exact, self.down)[0]
            return
        patch, length = with_feedback(self.code, mean, self.error, self.down)
        self.patches.append(length)
        self.weights = {name: weight + patch[name] for name, weight in self.weights.items()}
        if self.code is nncodec and len(self.patches) % 5 == 0:
            self.whole = nncodec(self.weights, self.first)[1]


def train(task, code, up, down, first):
    """A report for each round."""
    model, local = task.make_model(), task.make_model()
    weights = {name: p.detach().clone() for name, p in model.named_parameters()}
    server, errors = Publisher(code, weights, down, first), {}
    buffer_bytes = 2 * sum(buffer.numel() for buffer in model.buffers())
    size = sum(tensor.numel() for tensor in model.state_dict().values())
    for number in range(1, task.experiment.rounds + 1):
        shards = {client: task.shard(client) for client in task.cohort(number)}
        total, bytes_up, bytes_down = sum(map(len, shards.values())), 0, 0
        mean = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        buffers = {name: torch.zeros(buffer.shape) for name, buffer in model.named_buffers()}
        for client, shard in shards.items():
            bytes_down += server.charge(client) + buffer_bytes
            local.load_state_dict(model.state_dict() | server.weights)
            task.trainer.train(local, shard, client, number)
            delta = {n: p.detach() - server.weights[n] for n, p in local.named_parameters()}
            decoded, length = with_feedback(code, delta, errors.setdefault(client, {}), up)
            bytes_up += length + buffer_bytes
            for name, tensor in [*decoded.items(), *local.named_buffers()]:
                (mean | buffers)[name].add_(tensor, alpha=len(shard) / total)
        server.step(mean)
        model.load_state_dict(server.weights | buffers)
        yield RoundReport(
            round=number,
            bytes_up=bytes_up,
            bytes_down=bytes_down,
            bytes_float32=8 * size * len(shards),
            uploads=len(shards),
            loss=None,
            metrics=task.evaluate(model, number),
            parameters=sum(weight.numel() for weight in weights.values()),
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
    peers = {"nncodec": nncodec, "eden": eden, "nvflare": nvflare}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("peer", choices=peers)
    parser.add_argument("--up", type=int, required=True, help="NNCodec's qp, or the others' bits")
    parser.add_argument("--down", type=int, required=True)
    parser.add_argument("--first", type=int, help="for a whole model; default: as --down")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="a new file; without it, one upload is timed")
    parser.add_argument("changes", nargs="*", metavar="OPTION=VALUE", help="to the workload")
    arguments = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    changes = dict(change.split("=") for change in arguments.changes)
    task = Task(workload(arguments.workload, **changes), arguments.seed, "cpu")
    code = peers[arguments.peer]
    if arguments.log is None:
        print(json.dumps(time_one_way(task, code, arguments.up)))
        return
    settings = {"up": arguments.up, "down": arguments.down}
    settings["first"] = arguments.first or arguments.down
    write_log(arguments.log, {"method": arguments.peer} | settings, train(task, code, **settings))
    print(json.dumps(read_runs([arguments.log])[0].totals()))


if __name__ == "__main__":
    main()
