import gc
import logging

import pytest
import torch

from tests.flower.local import LegacyApp, MessageApp


@pytest.fixture(autouse=True)
def one_thread():
    """As in the Flower processes: the order of a sum depends on the number of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def quick_collections():
    """Some of Flower's rules collect garbage for each reply, which walks all that is imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(params=[MessageApp, LegacyApp], ids=["message", "legacy"])
def api(request):
    return request.param


@pytest.fixture
def flower_log(caplog):
    caplog.set_level(logging.INFO, "flwr")
    return lambda: "\n".join(r.getMessage() for r in caplog.records if r.name == "flwr")
