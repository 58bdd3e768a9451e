"""The arithmetic, against Moonshot's expected outputs and against transformers."""

import unicodedata

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file

from helpers import (
    CHECKPOINTS,
    K25,
    KERNEL_DEVICE,
    SAMPLE,
    SIGLIP,
    SMOLVLM2,
    edit_json,
    needs_triton,
    noise,
    random_patches,
    relative_error,
)
from material import footage, photo
from moonvit3d import Clip, Encoder, MoonViT3D, MoonViT3DConfig, Sampling, architectures, pack
from moonvit3d.checkpoints import open_checkpoint
from moonvit3d.checkpoints.families import moonshot
from moonvit3d.preprocess import cost

CASES = [
    (family, case)
    for family in ("kimi-k25-tiny", "kimi-k3-tiny", "kimi-vl-tiny")
    for case in ("image_padded", "image_shrunk", "clip_9_frames", "clip_6_frames")
    if family != "kimi-vl-tiny" or case.startswith("image")
]


def load(source, backend):
    device = KERNEL_DEVICE if backend == "triton" else "cpu"
    return Encoder.from_pretrained(source, backend=backend, device=device, dtype="float32")


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=[needs_triton, pytest.mark.gpu])])
@pytest.mark.parametrize(("family", "case"), CASES)
def test_frames_to_tokens_match_moonshot(family, case, backend):
    expected = load_file(CHECKPOINTS / f"{family}.expected.safetensors")
    frames = expected[f"{case}.frames"]
    media = frames[0] if len(frames) == 1 else Clip(frames, fps=2)
    encoder = load(CHECKPOINTS / family, backend)

    embedding = encoder.encode(media)
    assert torch.equal(embedding.grid_thw, expected[f"{case}.grid_thw"])
    assert relative_error(embedding.tokens, expected[f"{case}.tokens"]) < 1e-5

    packed = pack([media], encoder.config)  # with gradients on, other ops run
    assert relative_error(encoder.model.tower(packed.pixel_values, packed.grid_thw), expected[f"{case}.pooled"]) < 1e-5


@pytest.mark.parametrize(
    ("family", "kind", "eps"),
    [
        ("kimi-k25-tiny", torch.nn.LayerNorm, 1e-5),
        ("kimi-k3-tiny", torch.nn.RMSNorm, 2**-23),
        ("kimi-vl-tiny", torch.nn.LayerNorm, 1e-5),
    ],
)
def test_every_norm_has_the_right_eps(family, kind, eps):
    model = MoonViT3D.from_pretrained(CHECKPOINTS / family, dtype="bfloat16")
    assert [m.eps for m in model.tower.modules() if isinstance(m, kind)] == [eps] * 5
    assert [m.eps for m in model.projector.modules() if isinstance(m, kind)] == [1e-5]


@pytest.mark.parametrize(
    ("config", "tower", "projector"),
    [
        (MoonViT3DConfig(), 416_866_032, 54_277_888),
        (architectures.K3, 401_214_464, 46_144_512),
        (architectures.KIMI_VL, 416_866_032, 30_679_808),
    ],
)
def test_parameter_counts(config, tower, projector):
    with torch.device("meta"):
        model = MoonViT3D(config)
    assert sum(p.numel() for p in model.tower.parameters()) == tower
    assert sum(p.numel() for p in model.projector.parameters()) == projector
    assert cost.weight_elements(config) == pytest.approx(tower + projector, rel=2e-3)


def test_full_width_tower_matches_transformers():
    config = MoonViT3DConfig(num_hidden_layers=3, projector="none")
    theirs = transformers.Kimi_K25VisionModel(transformers.Kimi_K25VisionConfig(num_hidden_layers=3)).eval()
    ours = MoonViT3D(config)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))  # biases start at zero, which would hide a mix-up
        ours.load_state_dict(moonshot.convert(config, theirs.state_dict())[1])
        pixels, grid_thw = random_patches([(4, 6, 10), (1, 8, 4), (3, 2, 2), (3, 2, 2), (1, 2, 70), (2, 10, 6)])
        assert relative_error(ours.tower(pixels, grid_thw), theirs(pixels, grid_thw).pooler_output) < 1e-5


@needs_triton
def test_a_real_video_through_the_triton_back_end():
    through_triton, through_torch = (load(K25, name).encode(footage("bikes.mp4")) for name in ("triton", "torch"))
    assert len(through_torch.vectors) == 5
    assert relative_error(through_triton.tokens, through_torch.tokens) < 1e-5


def test_siglip_image_and_text_vectors_match_transformers(siglip):
    image, texts = photo("chelsea.png").resize((224, 224)), ["a cat", "A Cup of Coffee, on a saucer."]
    model = transformers.SiglipModel.from_pretrained(SIGLIP)
    inputs = transformers.AutoProcessor.from_pretrained(SIGLIP)(
        images=image, text=texts, padding="max_length", return_tensors="pt"
    )
    with torch.no_grad():
        expected = model(**inputs)
    assert relative_error(siglip.encode(image).vectors, expected.image_embeds) < 1e-4
    assert relative_error(siglip.encode_text(texts), expected.text_embeds) < 1e-4
    assert siglip.config == architectures.SIGLIP_BASE


def test_smolvlm2_tokens_match_transformers():
    image = photo("coffee.png").resize((512, 512))
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM2).image_processor
    pixels = processor([image], do_image_splitting=False, size={"longest_edge": 512}, return_tensors="pt").pixel_values
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM2, dtype=torch.float32).model
    with torch.no_grad():
        expected = model.connector(model.vision_model(pixels[0]).last_hidden_state)[0]
    assert relative_error(Encoder.from_pretrained(SMOLVLM2, device="cpu").encode(image).tokens, expected) < 1e-4


def test_a_tower_whose_size_is_no_multiple_of_its_patch_drops_the_same_pixels(tmp_path):
    """As so400m does: 384 is 27 patches of 14, and 6 pixels more."""
    sizes = {"hidden_size": 32, "intermediate_size": 52, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SiglipConfig(vision_config=sizes | {"image_size": 48, "patch_size": 14}, text_config=sizes)
    model = transformers.SiglipModel(config).eval()
    model.save_pretrained(tmp_path)
    image = noise(48, 48)
    with torch.no_grad():
        expected = model.vision_model(torch.tensor(image).permute(2, 0, 1)[None] / 127.5 - 1).pooler_output
    assert (
        relative_error(Encoder.from_pretrained(tmp_path, device="cpu").encode(image).vectors, F.normalize(expected))
        < 1e-5
    )


def test_each_scene_of_the_sample_gets_its_caption(siglip):
    captions = ["a cat", "a cup of coffee", "a rocket on a launch pad", "a dog", "a bicycle", "a bowl of soup"]
    scores = siglip.encode(SAMPLE).vectors @ siglip.encode_text(captions).T
    assert scores.argmax(1).tolist() == [0, 1, 2]


TEXTS = [
    "A Cat",
    "",
    " two  spaces\tand/or <b>tags</b>, no?",
    "고양이",
    "naïve café 🚀",
    "a </s> <eos> b",
    "long " * 99,
]


@pytest.mark.filterwarnings("ignore:The text encoder reads only")
@pytest.mark.parametrize("name", ["google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"])
def test_the_text_tower_is_transformers(name):
    encoder = Encoder.from_pretrained(name, device="cpu")
    options = {"padding": "max_length", "truncation": True, "max_length": 64, "split_special_tokens": True}
    ids = transformers.AutoTokenizer.from_pretrained(name)([text.lower() for text in TEXTS], **options)["input_ids"]
    assert encoder.text_encoder.token_ids(TEXTS) == ids
    with torch.no_grad():
        expected = transformers.SiglipTextModel.from_pretrained(name)(torch.tensor(ids)).pooler_output
    assert relative_error(encoder.encode_text(TEXTS), F.normalize(expected)) < 1e-5

    decomposed = [unicodedata.normalize("NFD", text) for text in ("고양이", "커피", "로켓")]
    if "siglip2" in name:
        assert (encoder.encode_text(decomposed) @ encoder.encode(SAMPLE).vectors.T).argmax(1).tolist() == [0, 1, 2]


def test_a_text_encoder_with_a_sentencepiece_model_alone(siglip, tmp_path):
    siglip.save_pretrained(tmp_path)
    (tmp_path / "text" / "tokenizer.json").unlink()
    edit_json(tmp_path / "config.json", lambda values: values.pop("checksums"))
    assert torch.equal(Encoder.from_pretrained(tmp_path).encode_text(TEXTS[:3]), siglip.encode_text(TEXTS[:3]))


def test_special_tokens_in_a_caption_stay_text(siglip):
    ids = siglip.text_encoder.token_ids(["a </s> cat", "a cat"])
    assert ids[0].index(1) > ids[1].index(1)  # 1 is the end token
    assert relative_error(siglip.encode_text("a cat</s>"), siglip.encode_text("a cat")) > 1e-3
    with pytest.warns(UserWarning, match="first 64 tokens"):
        siglip.encode_text("a cat and " * 40)


def test_an_inflated_tower_keeps_its_function_on_a_still_clip(siglip):
    frame, sampling = np.asarray(photo("rocket.jpg")), Sampling(max_patches=64)
    image, clip = siglip.encode([frame, Clip([frame] * 4, fps=2)], sampling)
    assert relative_error(clip.tokens, image.tokens) < 1e-4


def test_k3_blends_transparency_onto_a_chessboard_after_resizing():
    config = open_checkpoint(CHECKPOINTS / "kimi-k3-tiny").config
    packed = pack([Image.new("RGBA", (224, 224), (0, 255, 0, 0))], config)  # halved, to 8x8 patches
    first_patch = ((packed.pixel_values[0] + 1) * 127.5).round()
    assert first_patch[:, [0, 7, 0, 8, 8], [0, 7, 8, 0, 8]].tolist() == [[255, 255, 180, 180, 255]] * 3
