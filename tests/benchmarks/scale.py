"""The server's time and memory over many clients and rounds: `python -m tests.benchmarks.scale`.

Clients keep nothing between rounds here, so that the process's memory is the server's.
"""

import argparse
import random
import resource

import torch

import fedahp_plugins as ahp
from tests.support import X, mlp


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=10_000)
    parser.add_argument("--cohorts", default="100,1000,1000,1000", help="the size of each round")
    parser.add_argument("--repeat", type=int, default=1, help="rounds for each of those sizes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    random.seed(0)
    server, target = ahp.Server(mlp(256), (X,)), mlp(256).state_dict()
    target = {name: torch.randn_like(weight) for name, weight in target.items()}
    for size in map(int, arguments.cohorts.split(",")):
        seconds = 0.0
        for _ in range(arguments.repeat):
            server.begin_round(random.sample(range(arguments.clients), size))
            for name in server.run.cohort:
                client = ahp.Client()
                server.forget(name)
                state = client.receive(server.send(name))
                trained = {key: weight.lerp(target[key], 0.05) for key, weight in state.items()}
                server.receive(name, client.send(trained, num_examples=1))
            seconds += server.end_round().server_seconds
        weights = server.model.state_dict()
        error = torch.cat([(weights[key] - target[key]).flatten() for key in target]).std()
        print(
            f"round {server.run.round}, {size} clients: "
            f"{1e3 * seconds / size / arguments.repeat:.2f} ms of server time an upload, "
            f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB, "
            f"distance from the optimum {error:.3f}"
        )


if __name__ == "__main__":
    main()
