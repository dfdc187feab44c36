"""A model is built in files, with the weights that it would have in memory."""

import psutil
import torch
from torch import nn

from ray_ddp.utils import paging
from tests.processes import Process, wait_for


def model():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 12).double()  # which copies the layer, and each weight


def build_in_files():
    with paging.building():
        nn.Linear(1, 1)  # for what that imports
    before = psutil.Process().memory_info().rss
    with paging.building():
        built = model()
    size = sum(parameter.nbytes for parameter in built.parameters())
    wait_for(lambda: psutil.Process().memory_info().rss - before < size / 3, seconds=30)
    torch.testing.assert_close(built.state_dict(), model().state_dict(), rtol=0, atol=0)


def test_a_model_in_files_takes_little_memory():
    Process(build_in_files).wait()
