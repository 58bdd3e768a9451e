import os
import shutil

import pytest
import torch
from PIL import Image

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports its usage
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

from helpers import K25, MEDIA, SIGLIP, noise
from moonvit3d import Encoder


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files that have such tests, since the others need av, Dask and more."""
    if config.getoption("markexpr") == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text(encoding="utf-8") or None
    return None


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def without_bfloat16(monkeypatch):
    """Commands run in the precision that they ship with, as on a CPU without bfloat16, so that machines agree."""
    monkeypatch.setattr("moonvit3d.model.loading.has_bfloat16", lambda: False)


@pytest.fixture
def exact_commands(monkeypatch):
    """For a test that compares a command's result with that of an exact `Encoder`."""
    monkeypatch.setattr("moonvit3d.model.loading.fastest_cpu_precision", lambda *_: (torch.float32, None))


@pytest.fixture(scope="session")
def tiny():
    return Encoder.from_pretrained(K25, device="cpu")


@pytest.fixture(scope="session")
def siglip():
    return Encoder.from_pretrained(SIGLIP, device="cpu")


@pytest.fixture
def library(tmp_path):
    """Two videos and six images, to index."""
    folder = tmp_path / "my media"
    (folder / "отпуск 2024").mkdir(parents=True)
    for source, name in {"vfr.mp4": "a.mp4", "rotate_180.mov": "отпуск 2024/猫 [1].MOV", "exif_6.jpg": "B.JPG"}.items():
        shutil.copy(MEDIA / source, folder / name)
    for index in range(5):
        Image.fromarray(noise(30, 40 + index, seed=index)).save(folder / f"{index}.png")
    return folder
