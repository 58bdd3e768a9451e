"""transformers' Auto classes and Trainer, and sentence-transformers."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig, AutoModel, AutoProcessor, Trainer, TrainingArguments

import moonvit3d.transformers_models  # noqa: F401
from helpers import DATA, MEDIA, SAMPLE, edit_json, noise, relative_error, tiny_siglip
from moonvit3d import CheckpointError, Clip, Encoder, Sampling
from moonvit3d.sentence_transformers_module import MoonViT3DModule
from servers import data_url

IMAGE = MEDIA / "grey.jpg"
SEARCH = Sampling(frames_apart=True, max_patches=9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_siglip(source := tmp_path_factory.mktemp("siglip"))
    Encoder.from_pretrained(source, device="cpu").save_pretrained(folder := tmp_path_factory.mktemp("saved"))
    return folder


@pytest.fixture(scope="module")
def encoder(folder):
    return Encoder.from_pretrained(folder, device="cpu")


@pytest.mark.parametrize("sampling", [None, Sampling(fps=1.5, frames_apart=True)], ids=str)
@pytest.mark.parametrize("name", ["siglip", "model-v1", "model-v2", "pair-v1"])
def test_the_auto_classes_agree_with_encode(folder, name, sampling):
    folder = folder if name == "siglip" else DATA / "formats" / name
    encoder, model = Encoder.from_pretrained(folder, device="cpu"), AutoModel.from_pretrained(folder)
    assert AutoConfig.from_pretrained(folder).hidden_size == encoder.config.hidden_size
    with torch.no_grad():
        output = model(**AutoProcessor.from_pretrained(folder)(images=IMAGE, videos=[SAMPLE], sampling=sampling))
    expected = encoder.encode([IMAGE, SAMPLE], sampling)
    assert relative_error(output.last_hidden_state, torch.cat([each.tokens for each in expected])) < 1e-5
    assert relative_error(output.vectors, torch.cat([each.vectors for each in expected])) < 1e-5
    assert relative_error(output.pooler_output, torch.stack([each.vector for each in expected])) < 1e-5


def test_loading_options_work_or_are_refused(folder):
    assert AutoModel.from_pretrained(folder, dtype=torch.float64, device_map="cpu").dtype == torch.float64
    assert AutoModel.from_config(AutoConfig.from_pretrained(folder)).num_parameters() > 0
    assert not AutoModel.from_pretrained(folder, frames_apart=False).network.config.frames_apart
    for name in ("ignore_mismatched_sizes", "num_hidden_layers"):
        with pytest.raises(ValueError, match=name):
            AutoModel.from_pretrained(folder, **{name: 1})


def test_no_device_map_means_the_cpu_even_beside_a_gpu(folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert AutoModel.from_pretrained(folder, device_map=None).device.type == "cpu"


def test_trainer_trains_saves_and_resumes(folder, encoder, tmp_path):
    processor = AutoProcessor.from_pretrained(folder, sampling=SEARCH)
    clips, targets = [Clip(noise(1, 16, 16, seed=seed).repeat(4, 0), fps=2) for seed in range(2)], torch.eye(2, 16)

    def train(steps, resume):
        arguments = {"learning_rate": 1e-2, "lr_scheduler_type": "constant", "save_steps": 4, "report_to": "none"}
        arguments |= {"use_cpu": True, "remove_unused_columns": False, "activation_checkpointing": True}
        trainer = Trainer(
            AutoModel.from_pretrained(folder),
            TrainingArguments(tmp_path, max_steps=steps, **arguments),
            data_collator=lambda rows: {**processor(videos=[clips[row] for row in rows]), "labels": targets[rows]},
            train_dataset=[0, 1],
            processing_class=processor,
            compute_loss_func=lambda output, labels, **_: F.mse_loss(output.pooler_output, labels),
        )
        trainer.train(resume)
        return Encoder.from_pretrained(tmp_path / f"checkpoint-{steps}", device="cpu")

    def loss(encoder):
        return F.mse_loss(torch.stack([each.vector for each in encoder.encode(clips, SEARCH)]), targets).item()

    trained, resumed = train(4, None), train(8, True)
    assert loss(resumed) < loss(trained) < loss(encoder)
    assert loss(resumed) == pytest.approx(loss(train(8, None)), rel=1e-4)
    assert torch.equal(resumed.encode_text("a cat"), encoder.encode_text("a cat"))
    assert AutoProcessor.from_pretrained(tmp_path / "checkpoint-8").sampling == SEARCH


def test_sentence_transformers_takes_texts_images_and_videos(folder, encoder):
    model = SentenceTransformer(modules=[MoonViT3DModule(folder)], device="cpu")
    frames, picture = noise(5, 16, 24), Image.open(IMAGE)
    media = [
        (str(SAMPLE), SAMPLE),
        (MEDIA / "photo.heic",) * 2,
        (picture, IMAGE),
        ({"video": data_url(SAMPLE)}, SAMPLE),
        (frames[0],) * 2,
        (torch.tensor(frames).movedim(-1, 1), Clip(frames, fps=2)),
        ({"video": {"array": frames, "video_metadata": {"fps": 1}}}, Clip(frames, fps=1)),
        (Clip(frames, fps=4),) * 2,
    ]
    texts = ["a cat", "absent.mp4"]
    expected = [encoder.encode(same).vector for _, same in media]
    expected.extend(encoder.encode_text([*texts, str(IMAGE)]))
    actual = model.encode([*(given for given, _ in media), *texts, {"text": str(IMAGE)}], batch_size=4)
    np.testing.assert_allclose(actual, torch.stack(expected), atol=1e-5)
    assert model.encode(str(SAMPLE)).shape == (model.get_embedding_dimension(),)
    with pytest.raises(ValueError, match="truncated"):
        model.encode([str(MEDIA / "truncated_half.mp4")])


def test_sentence_transformers_saves_and_loads(folder, tmp_path):
    model = SentenceTransformer(modules=[MoonViT3DModule(folder, sampling=Sampling(fps=1))], device="cpu")
    model.save(str(tmp_path), create_model_card=False)
    loaded = SentenceTransformer(str(tmp_path), device="cpu", trust_remote_code=True)
    np.testing.assert_array_equal(loaded.encode(["a cat", str(SAMPLE)]), model.encode(["a cat", str(SAMPLE)]))


@pytest.mark.parametrize(
    ("name", "load"),
    [("processor_config.json", AutoProcessor.from_pretrained), ("moonvit3d_module.json", MoonViT3DModule.load)],
)
def test_settings_of_version_1(tmp_path, name, load):
    folder = shutil.copytree(DATA / "formats" / "model-v1", tmp_path / "model")
    shutil.copy(DATA / "formats" / "hugging-face-v1" / name, folder)
    assert load(str(folder)).sampling == Sampling(fps=1)
    edit_json(folder / name, lambda values: values.update(format_version=2))
    with pytest.raises(CheckpointError, match="Upgrade moonvit3d"):
        load(str(folder))
