"""The VLM as an ordinary transformers model: its processor, loss and generation, and Trainer, peft and TRL."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModel, AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

import moonvit3d.transformers_models  # noqa: F401
from helpers import DATA, MEDIA, SAMPLE, relative_error, tiny_language_model
from moonvit3d.vlm import VideoLM

pytestmark = pytest.mark.filterwarnings("ignore:The projector is untrained", "ignore:.*pin_memory")
TENSORS = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}


def turn(role, *parts):
    kinds = ({"type": "text", "text": p} if isinstance(p, str) else {"type": "video", "path": str(p)} for p in parts)
    return {"role": role, "content": list(kinds)}


MIXED = [
    turn("user", SAMPLE, "What?"),
    turn("assistant", "A cat."),
    turn("user", "And ", MEDIA / "grey.jpg", "?"),
    turn("assistant", "Grey <|im_end|>"),
]
TEXT_ONLY = [turn("user", "Two and two?"), turn("assistant", "Four")]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    torch.manual_seed(0)
    VideoLM.attach(tiny, *tiny_language_model()).save_pretrained(folder := tmp_path_factory.mktemp("vlm"))
    return folder


def load(folder):
    return AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)


@pytest.mark.parametrize("is_old", [False, True])
def test_generate_gives_the_words_of_chat_also_in_a_batch(folder, is_old):
    folder = DATA / "formats" / "pair-v1" if is_old else folder
    (model, processor), vlm = load(folder), VideoLM.from_pretrained(folder, device="cpu")
    conversations = [MIXED[:3], TEXT_ONLY[:1], MIXED[:1]]
    inputs = processor.apply_chat_template(conversations, **TENSORS)
    output = model.generate(**inputs, max_new_tokens=5)[:, inputs["input_ids"].shape[1] :]
    words = [text.strip() for text in processor.batch_decode(output, skip_special_tokens=True)]
    assert words == [vlm.chat(each, max_new_tokens=5) for each in conversations]


def test_only_the_assistants_turns_are_labelled_and_gradients_reach_the_patches(folder):
    model, processor = load(folder)
    batch = processor.collate([{"messages": MIXED}, TEXT_ONLY])
    labelled = [processor.decode(row[row >= 0]) for row in batch["labels"]]
    assert labelled == ["A cat.<|im_end|>Grey <|im_end|><|im_end|>", "Four<|im_end|>"]

    batch["pixel_values"].requires_grad_()
    output = model(**batch, output_hidden_states=True)
    output.loss.backward()
    assert batch["pixel_values"].grad.flatten(1).any(1).all()
    assert [each.shape for each in output.hidden_states] == [(*batch["input_ids"].shape, 24)] * 3

    alone, counts = (
        [model(**processor.collate([each])).loss for each in (MIXED, TEXT_ONLY)],
        (batch["labels"] >= 0).sum(1),
    )
    assert relative_error(output.loss, torch.stack(alone) @ counts.float() / counts.sum()) < 1e-5
    with pytest.raises(ValueError, match="needs an answer"):
        processor.collate([MIXED[:1]])


def test_the_encoder_alone_loads_from_the_same_folder_and_gives_hidden_states(folder):
    model, inputs = AutoModel.from_pretrained(folder, device_map={"": "cpu"}), load(folder)[1](videos=SAMPLE)
    states = model(**inputs, output_hidden_states=True).hidden_states
    assert len(states) == model.config.num_hidden_layers + 1
    assert torch.equal(states[-1], model.network.forward_features(inputs["pixel_values"], inputs["grid_thw"])[0])


def arguments(kind, folder, **others):
    usual = {"max_steps": 6, "learning_rate": 3e-3, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    return kind(str(folder), remove_unused_columns=False, **usual | others)


def test_trainer_trains_saves_and_resumes(folder, tmp_path):
    model, processor = load(folder)
    dataset, batch = [{"messages": MIXED}, {"messages": TEXT_ONLY}], processor.collate([MIXED])
    before = model(**batch).loss.item()
    settings = arguments(TrainingArguments, tmp_path, save_steps=3, gradient_checkpointing=True)
    Trainer(model, settings, processor.collate, dataset, processing_class=processor).train()
    after = load(tmp_path / "checkpoint-6")[0](**batch).loss.item()
    assert after == pytest.approx(model.eval()(**batch).loss.item()) and after < before - 0.1

    halfway = tmp_path / "checkpoint-3"
    with pytest.raises(ValueError, match="first load the model from that checkpoint"):
        Trainer(load(folder)[0], settings, processor.collate, dataset).train(str(halfway))
    Trainer(resumed := load(halfway)[0], settings, processor.collate, dataset).train(str(halfway))
    assert resumed.eval()(**batch).loss.item() == pytest.approx(after, rel=1e-4)


def test_sft_trainer_with_peft_saves_a_small_adapter_that_loads_without_a_merge(folder, tmp_path):
    model, processor = load(folder)
    batch = processor.collate([MIXED])
    before = model(**batch).loss
    trainer = SFTTrainer(
        model,
        arguments(SFTConfig, tmp_path / "run", bf16=False, dataset_kwargs={"skip_prepare_dataset": True}),
        data_collator=processor.collate,
        train_dataset=Dataset.from_list([{"messages": MIXED}, {"messages": TEXT_ONLY}]),
        processing_class=processor,
        peft_config=LoraConfig(target_modules=["q_proj", "v_proj"], modules_to_save=["projector"]),
    )
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    assert (tmp_path / "adapter" / "adapter_model.safetensors").stat().st_size < 2e6

    loaded = PeftModel.from_pretrained(load(folder)[0], tmp_path / "adapter")
    assert (
        loaded(**batch).loss == pytest.approx(trainer.model.eval()(**batch).loss.item())
        and loaded(**batch).loss < before
    )
    inputs = processor.apply_chat_template(MIXED[:1], **TENSORS)
    words = processor.decode(loaded.generate(**inputs, max_new_tokens=4)[0, -4:]).strip()
    assert (VideoLM(loaded).chat(MIXED[:1], max_new_tokens=4), loaded.is_untrained) == (words, False)
