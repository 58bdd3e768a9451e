import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

from helpers import K25, SIGLIP
from moonvit3d import Encoder


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny():
    return Encoder.from_pretrained(K25, device="cpu")


@pytest.fixture(scope="session")
def siglip():
    return Encoder.from_pretrained(SIGLIP, device="cpu")
