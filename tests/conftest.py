import os

import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"
torch.set_num_threads(1)  # the models are tiny, and idle threads spin


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
