"""Train a workload with another codec, on the partitions, cohorts and weights of `fedahp run`.

    pip install 'numpy<2' nncodec srrcomp    # in an environment of its own
    python -m tests.benchmarks.peers fashion nncodec --up -22 --down -28

Differences travel both ways, and each sender adds its last error to its next message. A client
that missed rounds is charged the cheaper of the missed differences and the whole model. In the
peer's favour, it then holds the exact published model, and buffers travel as float16.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from statistics import fmean

import torch

from fedahp_plugins.lab.experiment import workload
from fedahp_plugins.lab.task import Task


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


def with_feedback(code, tensors, errors, setting):
    owed = {name: tensor + errors.get(name, 0) for name, tensor in tensors.items()}
    decoded, length = code(owed, setting)
    if code is nncodec:  # EDEN is unbiased, and is used without
        errors.update({name: owed[name] - decoded[name] for name in owed})
    return decoded, length


def train(task, code, up, down):
    model, local = task.make_model(), task.make_model()
    weights = {name: p.detach().clone() for name, p in model.named_parameters()}
    published, whole = code(weights, down) if code is nncodec else code(weights, 4)
    buffer_bytes = 2 * sum(buffer.numel() for buffer in model.buffers())
    patches, last_seen, errors, server_error, accuracies = [], {}, {}, {}, []
    totals = {"bytes_up": 0, "bytes_down": 0, "first_downloads": 0}
    for number in range(1, task.experiment.rounds + 1):
        shards = {client: task.shard(client) for client in task.cohort(number)}
        total = sum(map(len, shards.values()))
        mean = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        buffers = {name: torch.zeros(buffer.shape) for name, buffer in model.named_buffers()}
        for client, shard in shards.items():
            missed = sum(patches[last_seen[client] :]) if client in last_seen else whole
            totals["bytes_down"] += min(missed, whole) + buffer_bytes
            totals["first_downloads"] += 0 if client in last_seen else whole
            last_seen[client] = len(patches)
            local.load_state_dict(model.state_dict() | published)
            task.trainer.train(local, shard, client, number)
            delta = {name: p.detach() - published[name] for name, p in local.named_parameters()}
            decoded, length = with_feedback(code, delta, errors.setdefault(client, {}), up)
            totals["bytes_up"] += length + buffer_bytes
            for name, tensor in [*decoded.items(), *local.named_buffers()]:
                (mean | buffers)[name].add_(tensor, alpha=len(shard) / total)
        patch, length = with_feedback(code, mean, server_error, down)
        patches.append(length)
        published = {name: weight + patch[name] for name, weight in published.items()}
        if code is nncodec and number % 5 == 0:
            whole = code(published, down)[1]
        model.load_state_dict(published | buffers)
        if number in task.last_tenth:
            accuracies.append(task.trainer.evaluate(model, task.test)["accuracy"])
    size = sum(tensor.numel() for tensor in model.state_dict().values())
    float32 = 8 * size * task.experiment.cohort * task.experiment.rounds
    saving = float32 / (totals["bytes_up"] + totals["bytes_down"])
    return {"accuracy": fmean(accuracies), "saving": saving, **totals}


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
    parser.add_argument("workload")
    parser.add_argument("peer", choices=["nncodec", "eden"])
    parser.add_argument("--up", type=float, required=True, help="NNCodec's qp, or EDEN's bits")
    parser.add_argument("--down", type=float, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--time", action="store_true", help="only time one upload")
    parser.add_argument("changes", nargs="*", metavar="OPTION=VALUE", help="to the workload")
    arguments = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    changes = dict(change.split("=") for change in arguments.changes)
    task = Task(workload(arguments.workload, **changes), arguments.seed, "cpu")
    code = {"nncodec": nncodec, "eden": eden}[arguments.peer]
    if arguments.time:
        print(json.dumps(time_one_way(task, code, arguments.up)))
    else:
        print(json.dumps(train(task, code, arguments.up, arguments.down)))


if __name__ == "__main__":
    main()
