"""The table of docs/export.md: `python -m tests.benchmarks.onnx_latency`."""

import tempfile
import time
from pathlib import Path
from statistics import median

import onnxruntime
import torch
from torchvision.models import resnet18

import fedahp_plugins as ahp


def milliseconds(path, images):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    times = []
    for _ in range(30):
        start = time.process_time()
        session.run(None, {session.get_inputs()[0].name: images.numpy()})
        times.append(time.process_time() - start)
    return 1000 * median(times)


if __name__ == "__main__":
    torch.set_num_threads(1)
    example = (torch.randn(2, 3, 224, 224),)
    for target in 1, 0.5, 0.25:
        torch.manual_seed(0)
        config = ahp.Config(method="fedavg", target_flops=target, num_rounds=1)
        model = ahp.Server(resnet18(num_classes=10), example, config).model
        with tempfile.TemporaryDirectory() as folder:
            ahp.export_model(model, example, folder)
            path = Path(folder, "model.onnx")
            program = torch.export.load(Path(folder, "model.pt2"))
            torch.onnx.export(program, f=path, dynamo=True, external_data=False, verbose=False)
            latency = milliseconds(path, example[0][:1])
            print(f"| {target} | {path.stat().st_size / 1e6:.1f} | {latency:.1f} |", flush=True)
