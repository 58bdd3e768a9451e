import copy
import json
import os
import runpy
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from moonvit3d import MoonViT3DConfig

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
MEDIA = DATA / "media"
CHECKPOINTS = DATA / "checkpoints"
K25 = CHECKPOINTS / "kimi-k25-tiny"
TINY_SIGLIP = DATA / "formats" / "model-v3"  # with a trained head
SAMPLE = ROOT / "examples" / "sample.mp4"
SIGLIP = "google/siglip-base-patch16-224"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs what Windows lacks, such as signals or free links")
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton has no wheel for this platform")


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), dtype=np.uint8)


def small_config(**changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    return MoonViT3DConfig(**sizes | {"position_table_size": (6, 6), "text_hidden_size": 24} | changes)


def random_patches(grids, patch_size=14):
    grid_thw = torch.tensor(grids)
    return torch.randn(int(grid_thw.prod(1).sum()), 3, patch_size, patch_size), grid_thw


def copy_checkpoint(tmp_path, name="kimi-k25-tiny"):
    return Path(shutil.copytree(CHECKPOINTS / name, tmp_path / name))


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def run_python(*arguments, check=True, **options):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_cli(capsys, *arguments):
    """The real entry point, in this process. Gives (status, stdout, stderr)."""
    from moonvit3d.cli import main

    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setattr(sys, "argv", ["moonvit3d", *map(str, arguments)])
        main()
    return ending.value.code or 0, *capsys.readouterr()


def tiny_kimi():
    """transformers' whole K2.5, small and random. Tokens 90 to 93 are image, video, and the marks around them."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    attention = {"num_key_value_heads": 2, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8}
    config = transformers.Kimi_K25Config(
        vision_config=sizes | {"pos_emb_height": 6, "pos_emb_width": 6},
        text_config=sizes
        | attention
        | {"model_type": "deepseek_v3", "vocab_size": 100, "qk_nope_head_dim": 8, "v_head_dim": 16},
        projection_hidden_size=32,
        image_token_id=90,
        video_token_id=91,
        vision_start_token_id=92,
        vision_end_token_id=93,
    )
    model = transformers.Kimi_K25ForConditionalGeneration(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def indexed_names(folder):
    import pandas as pd

    return sorted(Path(path).name for path in set(pd.read_parquet(folder)["path"]))


def assert_same_rows(folder, expected_folder, atol=1e-6):
    """Embeddings can differ in their last bit, with what else shared their batch."""
    import pandas as pd

    actual, expected = (
        pd.read_parquet(f).sort_values(["path", "group"], ignore_index=True) for f in (folder, expected_folder)
    )
    pd.testing.assert_frame_equal(
        actual.drop(columns="embedding"), expected.drop(columns="embedding"), check_exact=True
    )
    np.testing.assert_allclose(np.stack(actual["embedding"]), np.stack(expected["embedding"]), atol=atol, rtol=0)


def tiny_language_model(kind="llama", **changes):
    """A small random causal language model, with SmolLM2's real tokenizer and chat template."""
    import transformers

    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    rest = {
        "num_key_value_heads": 2,
        "vocab_size": 49152,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "initializer_range": 0.2,
    }
    config = transformers.AutoConfig.for_model(kind, **sizes | rest | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval(), copy.deepcopy(_smollm_tokenizer())


@cache
def _smollm_tokenizer():
    """Each load asks the hub."""
    import transformers

    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def single_frame_vlm(context=2048, search_model=None):
    """Like SmolVLM, which never learned from groups. A frame of 112x112 pixels or more has 16 tokens."""
    from moonvit3d import Encoder, MoonViT3D
    from moonvit3d.vlm import VideoLM

    encoder = Encoder(MoonViT3D(small_config(time_embedding="learned", rope_theta=None, max_frame_patches=64)))
    language = tiny_language_model(max_position_embeddings=context)
    model = VideoLM.attach(encoder, *language, frames_apart=True, single_frames=True).model
    model.config.untrained_projector = None
    return VideoLM(model, search_model=search_model)


def run_example(name, capsys):
    capsys.readouterr()
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


def listening_hosts(process):
    """Where this process and all below it accept connections."""
    family = [process, *process.children(recursive=True)]
    return {c.laddr.ip for member in family for c in member.net_connections() if c.status == psutil.CONN_LISTEN}


def torchrun(processes, *arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return run_python(
        ROOT / "tests" / "torchrun_on_loopback.py", f"--nproc-per-node={processes}", *arguments, env=environment
    )


def tiny_siglip(folder, **preprocessing):
    """Saves a small random SigLIP with its processor, as transformers does. Gives the model and the processor."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokenizer = transformers.AutoTokenizer.from_pretrained(DATA / "formats" / "pair-v1" / "language_model")
    tokenizer.pad_token = tokenizer.eos_token
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": None}
    config = transformers.SiglipConfig(
        vision_config=sizes | {"image_size": 16, "patch_size": 4}, text_config=sizes | tokens
    )
    images = transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16}, **preprocessing)
    parts = transformers.SiglipModel(config).eval(), transformers.SiglipProcessor(images, tokenizer)
    for part in parts:
        part.save_pretrained(folder)
    return parts


def training_command(folder, media="grey.jpg"):
    """Writes one sample, and gives the command that trains the stored VLM on it into `folder`/run."""
    if not (folder / "grey.jpg").exists():
        shutil.copy(MEDIA / "grey.jpg", folder)
    (folder / "data.jsonl").write_text(json.dumps({"question": "What?", "answer": "Grey", "media": media}))
    model = DATA / "formats" / "pair-v1"
    return "train", folder / "data.jsonl", "--model", model, "-o", folder / "run", "--batch-size", 1


def retrieval_command(folder):
    """As `training_command`, for two labelled files and the stored model that has a text encoder."""
    for name in ("grey.jpg", "vfr.mp4"):
        shutil.copy(MEDIA / name, folder)
    (folder / "labels.csv").write_text("path,label\ngrey.jpg,grey\nvfr.mp4,block")
    options = "--objective", "retrieval", "--model", DATA / "formats" / "model-v3", "--batch-size", 2
    return "train", folder / "labels.csv", *options, "-o", folder / "run"
