from functools import partial

import pytest
import torch

from tests.fedml.brokers import Brokers
from tests.fedml.jobs import Launcher, offline


@pytest.fixture(scope="package")
def shared_launcher(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in the jobs, so that the plain loop adds in the same order
    with offline(tmp_path_factory.mktemp("fedml")) as net:
        yield Launcher(net)
    torch.set_num_threads(threads)


@pytest.fixture(scope="package")
def brokers(shared_launcher):
    return Brokers(shared_launcher.net)


@pytest.fixture
def launcher(shared_launcher):
    yield shared_launcher
    shared_launcher.stop_all()


@pytest.fixture
def simulate(launcher, tmp_path):
    return partial(launcher.app, tmp_path)
