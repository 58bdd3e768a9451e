"""The VLM as an ordinary transformers model: its processor, loss and generation, and Trainer, peft and TRL."""

import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from datasets import Dataset
from huggingface_hub.utils import are_progress_bars_disabled
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import moonvit3d.transformers_models  # noqa: F401
from helpers import (
    DATA,
    MEDIA,
    ROOT,
    SAMPLE,
    TINY_SIGLIP,
    edit_json,
    noise,
    relative_error,
    tiny_language_model,
    torchrun,
)
from moonvit3d import CheckpointError, Encoder, Sampling
from moonvit3d._utils.hub import quiet_transformers
from moonvit3d.vlm import VideoLM

OLD = DATA / "formats" / "pair-v1"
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
    usual = {"max_steps": 4, "learning_rate": 3e-3, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    usual |= {"remove_unused_columns": False} if kind is TrainingArguments else {"bf16": False}
    return kind(str(folder), **usual | others)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("frozen", [None, "vision", "language_model"])
def test_trainer_saves_resumes_and_loads_the_best_model(tmp_path, frozen):
    def train(resume=None, **options):
        model, processor = load(OLD)
        if frozen:
            model.get_submodule(frozen).requires_grad_(False)
        options |= {"save_steps": 2, "per_device_train_batch_size": 1, "activation_checkpointing": True}
        dataset = [{"messages": MIXED}, {"messages": TEXT_ONLY}]  # so that some batches have no media
        settings = arguments(TrainingArguments, tmp_path, **options)
        Trainer(model, settings, processor.collate, dataset, dataset, processing_class=processor).train(resume)
        return model

    whole = train()
    assert whole.vision.tower.grad_checkpointing
    assert_same_weights(whole, load(tmp_path / "checkpoint-4")[0])
    assert_same_weights(whole, train(str(tmp_path / "checkpoint-2")))
    best = train(load_best_model_at_end=True, eval_strategy="steps", eval_steps=2, greater_is_better=True)
    assert_same_weights(best, load(tmp_path / "checkpoint-2")[0])  # the highest loss, so not the last


@pytest.mark.parametrize("with_adapter", [False, True])
@pytest.mark.parametrize("frames_apart", [False, True])
def test_a_run_resumes_only_in_a_model_that_attends_in_the_same_way(tmp_path, with_adapter, frames_apart):
    def train(frames_apart, resume=None):
        model = load_model(OLD, frames_apart=frames_apart)
        model = get_peft_model(model, LoraConfig(target_modules=["wqkv"])) if with_adapter else model
        settings = arguments(TrainingArguments, tmp_path, max_steps=2, save_steps=1)
        Trainer(model, settings, model.processor.collate, [MIXED[:2]]).train(resume)
        return model

    whole, checkpoint = train(frames_apart), str(tmp_path / "checkpoint-1")
    assert_same_weights(whole, train(frames_apart, checkpoint))
    with pytest.raises(ValueError, match=f"trained with frames_apart={frames_apart}"):
        train(not frames_apart, checkpoint)


def test_a_checkpoint_of_the_old_format_is_converted_before_it_is_resumed(tmp_path):
    model, folder = load(OLD)[0], shutil.copytree(OLD, tmp_path / "old")
    with pytest.raises(ValueError, match="convert it first"):
        model.load_state_dict(load_file(folder / "model.safetensors"), False)
    VideoLM.from_pretrained(folder).save_pretrained(folder)
    assert not model.load_state_dict(load_file(folder / "model.safetensors"), False).unexpected_keys
    assert load(folder)[0].vision.identity.fingerprint == Encoder.from_pretrained(OLD).model.identity.fingerprint


def test_two_ranks_train_and_save_under_ddp_and_fsdp(tmp_path):
    assert torchrun(2, ROOT / "tests" / "vlm_ranks.py", tmp_path).stdout.split().count("agreed") == 2


def test_label_smoothing_predicts_the_next_token(tmp_path):
    model, processor = load(OLD)
    batch = processor.collate([MIXED])
    expected = F.cross_entropy(model(**batch).logits[0, :-1], batch["labels"][0, 1:], label_smoothing=0.1)
    trainer = Trainer(model, arguments(TrainingArguments, tmp_path, label_smoothing_factor=0.1), processor.collate)
    assert trainer.evaluate([{"messages": MIXED}])["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_language_model_that_reads_more_than_embeddings_is_refused(tiny):
    sizes = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 99, "vocab_size": 99, "head_dim": 8}
    layers = {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0], "laurel_rank": 4}
    with pytest.raises(ValueError, match=r"Gemma3nForCausalLM .* per-layer embeddings"):
        VideoLM.attach(tiny, *tiny_language_model("gemma3n_text", **sizes, **layers))


def test_a_language_model_with_experts_saves_under_the_names_that_trainer_resumes_from(tiny, tmp_path):
    vlm = VideoLM.attach(tiny, *tiny_language_model("mixtral", num_local_experts=2))
    vlm.save_pretrained(tmp_path)
    method = "frames_apart=False,single_frames=False"
    assert load_file(tmp_path / "model.safetensors").keys() == {*vlm.model.state_dict(), method}
    assert_same_weights(vlm.model, load(tmp_path)[0])


def test_ask_is_greedy_whatever_the_generation_config_says():
    vlm = VideoLM.from_pretrained(OLD)
    greedy, inputs = vlm.chat(MIXED[:1], max_new_tokens=12), vlm.processor.apply_chat_template(MIXED[:1], **TENSORS)
    plain = vlm.model.generate(**inputs, max_new_tokens=12)
    vlm.model.generation_config.update(repetition_penalty=5.0, no_repeat_ngram_size=1, num_beams=2)
    assert vlm.chat(MIXED[:1], max_new_tokens=12) == greedy
    assert not torch.equal(vlm.model.generate(**inputs, max_new_tokens=12), plain)


def test_tokens_are_not_reused_across_adapter_settings():
    config = LoraConfig(target_modules=["wqkv"], init_lora_weights=False)
    adapted = get_peft_model(load(OLD)[0], config)
    vlm, base = VideoLM(adapted), VideoLM.from_pretrained(OLD).prepare(MIXED[:1])["inputs_embeds"]
    tuned = vlm.prepare(MIXED[:1])["inputs_embeds"]
    with adapted.disable_adapter():
        assert relative_error(vlm.prepare(MIXED[:1])["inputs_embeds"], base) < 1e-5 < relative_error(tuned, base)
    assert torch.equal(vlm.prepare(MIXED[:1])["inputs_embeds"], tuned)


@pytest.mark.parametrize("by_peft", [False, True])
def test_an_adapter_loads_only_on_a_base_that_attends_as_in_training(tmp_path, by_peft):
    model = load_model(OLD, frames_apart=True)
    batch, config = model.processor.collate([MIXED]), LoraConfig(target_modules=["wqkv"], init_lora_weights=False)
    model = get_peft_model(model, config) if by_peft else model.add_adapter(config) or model
    expected = model(**batch).loss.item()
    model.save_pretrained(tmp_path)

    for reload in (
        lambda **options: PeftModel.from_pretrained(load_model(OLD, **options), tmp_path),
        lambda **options: load_model(tmp_path, **options),
    ):
        loaded = reload(frames_apart=True)
        assert loaded(**batch).loss.item() == pytest.approx(expected)
        assert loaded.vision.identity.fingerprint != Encoder.from_pretrained(OLD).model.identity.fingerprint
        with pytest.raises(ValueError, match="trained with frames_apart=True"):
            reload()


@pytest.mark.filterwarnings("error:Found unexpected adapter keys")
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["projector"]}, {"trainable_token_indices": [3]}])
def test_every_save_of_an_adapter_records_the_method(tmp_path, options):
    adapted = get_peft_model(load_model(OLD, frames_apart=True), LoraConfig(target_modules=["q_proj"], **options))
    buffers = dict(adapted.named_buffers()).keys()
    adapted(**adapted.processor.collate([MIXED[:2]]))
    adapted.save_pretrained(tmp_path / "first")
    assert dict(adapted.named_buffers()).keys() == buffers  # DDP would send a new one to the other ranks

    loaded = PeftModel.from_pretrained(load_model(OLD, frames_apart=True), tmp_path / "first")
    loaded.save_pretrained(tmp_path / "again")
    loaded.load_state_dict(adapted.state_dict())
    for name in ("first", "again"):
        with pytest.raises(ValueError, match="trained with frames_apart=True"):
            PeftModel.from_pretrained(load_model(OLD), tmp_path / name)


def test_an_adapter_of_the_encoder_records_the_method(tmp_path):
    joint, apart = (AutoModel.from_pretrained(TINY_SIGLIP, frames_apart=each) for each in (False, True))
    get_peft_model(joint, LoraConfig(target_modules=["wqkv"])).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="trained with frames_apart=False"):
        PeftModel.from_pretrained(apart, tmp_path)


def test_a_model_that_is_saved_with_another_method_becomes_its_adapters_base(tmp_path):
    model = load_model(OLD, frames_apart=True)
    batch, config = model.processor.collate([MIXED]), LoraConfig(target_modules=["wqkv"], init_lora_weights=False)
    model.save_pretrained(tmp_path / "base")
    adapted = get_peft_model(model, config).train()
    adapted.save_pretrained(tmp_path / "adapter")
    assert load_model(tmp_path / "adapter")(**batch).loss.item() == pytest.approx(adapted(**batch).loss.item())


def load_model(folder, **options):
    return AutoModelForImageTextToText.from_pretrained(folder, **options)


def test_a_processor_that_disagrees_with_the_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="The processor has single_frames=True"):
        load(OLD)[0](**AutoProcessor.from_pretrained(OLD, single_frames=True).collate([MIXED]))
    with pytest.raises(ValueError, match="from_pretrained or attach"):
        load(OLD)[0](**AutoProcessor.from_pretrained(OLD, sampling=Sampling(frames_apart=True)).collate([MIXED]))


def test_a_vlm_has_one_sampling(tmp_path):
    vlm = VideoLM.from_pretrained(OLD)
    vlm.processor.sampling = sampling = Sampling(fps=1, max_patches=4)
    expected = vlm.encoder.encode(SAMPLE).tokens
    assert len(expected) < len(Encoder.from_pretrained(OLD).encode(SAMPLE).tokens)
    vlm.save_pretrained(tmp_path)
    loaded, (model, processor) = VideoLM.from_pretrained(tmp_path), load(tmp_path)
    for each in (vlm, loaded, loaded.encoder, processor, VideoLM(model), Encoder.from_pretrained(tmp_path)):
        assert each.sampling == sampling
    ids = processor.apply_chat_template(MIXED[:1], **TENSORS)["input_ids"]
    assert torch.equal(loaded.prepare(MIXED[:1])["inputs_embeds"][ids == model.config.image_token_id], expected)
    assert loaded.encoder.encode(SAMPLE, Sampling(end_seconds=2)).grid_thw[:, 0].tolist() == [2]


def test_dtype_auto_is_the_stored_one(tmp_path):
    vlm = VideoLM.from_pretrained(OLD, dtype="bfloat16")
    vlm.save_pretrained(tmp_path)
    assert (
        load_model(tmp_path, dtype="auto").dtype
        == AutoModel.from_pretrained(tmp_path, dtype="auto").dtype
        == torch.bfloat16
    )
    assert load_model(tmp_path).vision.identity.fingerprint == Encoder.from_pretrained(OLD).model.identity.fingerprint
    vlm.language_model.float()
    vlm.save_pretrained(tmp_path)
    assert load_model(tmp_path).language_model.dtype == torch.float32


@pytest.mark.parametrize("name", ["language_model.model.norm.weight", "vision.tower.final_norm.bias", "extra.weight"])
def test_loading_is_strict(tmp_path, name):
    load_model(OLD).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda values: values.pop("checksums"))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors = (
        {key: each for key, each in tensors.items() if key != name}
        if name in tensors
        else tensors | {name: torch.ones(1)}
    )
    save_file(tensors, tmp_path / "other.safetensors", {"format": "pt"})
    (tmp_path / "other.safetensors").replace(tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=name):
        load_model(tmp_path)


def test_shards_and_a_tokenizer_that_is_saved_again(folder, tmp_path):
    (model := load_model(folder)).save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=9)
    tokenizer.save_pretrained(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    assert_same_weights(model, load_model(tmp_path))


def test_an_offloaded_language_model_answers(folder, tmp_path):
    options = {"offload_folder": tmp_path, "device_map": {"vision": "cpu", "language_model": "disk"}}
    answers = (VideoLM(load_model(folder, **each)).chat(MIXED[:1], max_new_tokens=4) for each in (options, {}))
    assert next(answers) == next(answers)


def test_data_parallel_is_refused(folder):
    for model in (load_model(folder), AutoModel.from_pretrained(folder)):
        with pytest.raises(ValueError, match="torchrun"):
            model._replicate_for_data_parallel()  # what DataParallel calls on several GPUs


def test_download_bars_stay_on():
    before = are_progress_bars_disabled()
    with quiet_transformers():
        assert are_progress_bars_disabled() == before


def test_every_trainable_weight_gets_a_gradient():
    for frames_apart in (False, True):
        vlm = VideoLM.attach(Encoder.from_pretrained(TINY_SIGLIP), *tiny_language_model(), frames_apart=frames_apart)
        for conversation in (MIXED, TEXT_ONLY):
            vlm.model.zero_grad()
            vlm.model(**vlm.processor.collate([conversation])).loss.backward()
            assert all(each.grad is not None for each in vlm.model.parameters())


@pytest.mark.parametrize("is_old", [False, True])
def test_the_pipeline_gives_the_words_of_chat(folder, is_old):
    folder = OLD if is_old else folder
    messages = [
        {
            "role": "user",
            "content": [{"type": "image", "path": str(MEDIA / "grey.jpg")}, {"type": "text", "text": "What?"}],
        }
    ]
    pipeline = transformers.pipeline("image-text-to-text", model=str(folder))
    (result,) = pipeline(text=messages, max_new_tokens=4, return_full_text=False)
    assert result["generated_text"].strip() == VideoLM.from_pretrained(folder).chat(messages, max_new_tokens=4)


@pytest.mark.parametrize("kinds", [["image"] * 3, ["video", "video", "image"], ["image", "video"]])
def test_the_pipeline_answers_in_batches(folder, kinds):
    media = [Image.fromarray(noise(28, 28 * n)) if kind == "image" else str(SAMPLE) for n, kind in enumerate(kinds, 1)]
    chats = [
        [{"role": "user", "content": [{"type": kind, kind: each}, {"type": "text", "text": "What? " * (1 + place)}]}]
        for place, (kind, each) in enumerate(zip(kinds, media, strict=True))
    ]
    pipeline = transformers.pipeline("image-text-to-text", model=str(folder))
    alone, batched = (pipeline(text=chats, max_new_tokens=3, return_full_text=False, batch_size=n) for n in (1, 2))
    assert [each[0]["generated_text"] for each in batched] == [each[0]["generated_text"] for each in alone]


def image_rows(**columns):
    pictures = [Image.fromarray(noise(28, 28 * (1 + seed), seed=seed)) for seed in range(2)]
    return Dataset.from_list([{"images": [each], **columns} for each in pictures])


QUESTION, ANSWER = (
    [{"role": "user", "content": "What <|im_end|> <image>?"}],
    [{"role": "assistant", "content": "Noise."}],
)


def reward(completions, **_):
    return [float(sum(map(ord, each[0]["content"]))) for each in completions]


@pytest.mark.parametrize(
    ("trainer", "config", "columns"),
    [
        (SFTTrainer, SFTConfig, {"messages": QUESTION + ANSWER}),
        (SFTTrainer, SFTConfig, {"prompt": QUESTION, "completion": ANSWER}),
        (DPOTrainer, DPOConfig, {"prompt": QUESTION, "chosen": ANSWER, "rejected": [ANSWER[0] | {"content": "No."}]}),
        (GRPOTrainer, GRPOConfig, {"prompt": QUESTION}),
    ],
    ids=["SFT", "SFT on completions", "DPO", "GRPO"],
)
def test_trl_trains_on_image_columns_with_its_own_collators(folder, tmp_path, trainer, config, columns):
    (model, processor), options, extra = load(folder), {"max_steps": 2, "per_device_train_batch_size": 2}, {}
    if trainer is GRPOTrainer:
        options, extra = options | {"num_generations": 2, "max_completion_length": 4}, {"reward_funcs": reward}
    before, prompts, splice = model.vision.tower.patch_embed.weight.clone(), [], model.language_inputs

    def record(input_ids=None, *args, **kwargs):
        prompts.extend(input_ids.tolist())
        return splice(input_ids, *args, **kwargs)

    model.language_inputs = record
    settings = arguments(config, tmp_path, **options)
    trainer(model, args=settings, train_dataset=image_rows(**columns), processing_class=processor, **extra).train()
    assert not torch.equal(model.vision.tower.patch_embed.weight, before)
    assert all("What <|im_end|> <image>?" in processor.decode(ids, skip_special_tokens=True) for ids in prompts)
    assert not load(tmp_path / "checkpoint-2")[0].is_untrained


def test_sft_trainer_with_peft_saves_a_small_adapter_that_loads_without_a_merge(folder, tmp_path):
    model, processor = load(folder)
    batch = processor.collate([MIXED])
    before = model(**batch).loss
    trainer = SFTTrainer(
        model,
        arguments(
            SFTConfig, tmp_path / "run", remove_unused_columns=False, dataset_kwargs={"skip_prepare_dataset": True}
        ),
        data_collator=processor.collate,
        train_dataset=Dataset.from_list([{"messages": MIXED}, {"messages": TEXT_ONLY}]),
        processing_class=processor,
        peft_config=LoraConfig(target_modules=["q_proj", "v_proj"], modules_to_save=["projector"]),
    )
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    assert (tmp_path / "adapter" / "adapter_model.safetensors").stat().st_size < 2e6

    loaded = PeftModel.from_pretrained(load(folder)[0], tmp_path / "adapter")
    assert loaded(**batch).loss == pytest.approx(trainer.model.eval()(**batch).loss.item())
    assert loaded(**batch).loss < before
    inputs = AutoProcessor.from_pretrained(tmp_path / "adapter").apply_chat_template(MIXED[:1], **TENSORS)
    words = processor.decode(loaded.generate(**inputs, max_new_tokens=4)[0, -4:]).strip()
    assert (VideoLM(loaded).chat(MIXED[:1], max_new_tokens=4), loaded.is_untrained) == (words, False)


def test_a_video_that_trl_would_leave_behind_is_an_error(folder, tmp_path):
    model, processor = load(folder)
    dataset = Dataset.from_list([{"messages": MIXED[:2]}])
    with pytest.raises(ValueError, match="collate"):
        SFTTrainer(model, arguments(SFTConfig, tmp_path), train_dataset=dataset, processing_class=processor).train()


def test_a_vlm_answers_without_dropout_after_training():
    language_model, tokenizer = tiny_language_model(attention_dropout=0.9)
    vlm = VideoLM.attach(Encoder.from_pretrained(TINY_SIGLIP), language_model, tokenizer)
    expected = vlm.ask(None, "What?", max_new_tokens=8)
    vlm.model.train()
    assert vlm.ask(None, "What?", max_new_tokens=8) == expected
    assert all(each.training for each in vlm.model.modules())


def test_a_model_and_a_processor_of_different_methods_are_never_mixed():
    model = AutoModelForImageTextToText.from_pretrained(OLD, single_frames=True, frames_apart=True)
    processor = AutoProcessor.from_pretrained(OLD)
    with pytest.raises(ValueError, match="single_frames"):
        model.generate(**processor.apply_chat_template(MIXED[:1], **TENSORS))
    assert VideoLM(model, processor).processor.encoder_config.single_frames


@pytest.mark.parametrize("holds_a_model", [False, True])
def test_a_processor_that_was_saved_first_is_kept(tmp_path, holds_a_model):
    model, processor = load_model(OLD), AutoProcessor.from_pretrained(OLD, sampling=Sampling(fps=1))
    if holds_a_model:
        model.save_pretrained(tmp_path)
    processor.chat_template = "{{ messages }}"
    processor.save_pretrained(tmp_path, push_to_hub=False)
    for _ in range(2):
        with pytest.warns(UserWarning, match="whose sampling differs from the model's"):
            model.save_pretrained(save_directory=tmp_path)
        loaded = VideoLM.from_pretrained(tmp_path)
        assert (loaded.sampling, loaded.processor.chat_template) == (Sampling(fps=1), "{{ messages }}")

    loaded.sampling = Sampling(fps=3)
    loaded.save_pretrained(tmp_path)  # this saves the processor by design
    assert VideoLM.from_pretrained(tmp_path).sampling == Sampling(fps=3)


def test_a_kept_processor_gets_a_warning_only_if_it_differs(folder, tmp_path, recwarn):
    (model := load_model(OLD)).processor.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    assert not [each for each in recwarn if "keeps the processor" in str(each.message)]
    with pytest.warns(UserWarning, match="whose tokenizer differs"):
        load_model(folder).save_pretrained(tmp_path)


def test_padding_and_truncation_are_applied_or_reported(tmp_path):
    AutoProcessor.from_pretrained(OLD, truncation_side="left").save_pretrained(tmp_path)
    processor = AutoProcessor.from_pretrained(tmp_path)
    assert processor.batch_decode(processor(text="abcde", max_length=2)["input_ids"]) == ["de"]
    with pytest.raises(ValueError, match="padding_side must be"):
        processor(text="a", padding_side="Left")
    inputs = processor(text=["a", "bcd"], padding_side="right", return_attention_mask=True)
    with pytest.warns(UserWarning, match="padded on the right"):
        load_model(OLD).generate(**inputs, max_new_tokens=1)


def test_training_says_when_it_sees_no_media_or_would_save_another_sampling():
    model = AutoModelForImageTextToText.from_pretrained(OLD).train()
    with pytest.warns(UserWarning, match="held only text"):
        [model(**model.processor.collate([TEXT_ONLY])) for _ in range(4)]
    with pytest.warns(UserWarning, match="would be saved with"):
        model(**AutoProcessor.from_pretrained(OLD, sampling=Sampling(fps=1)).collate([MIXED]))


@pytest.mark.filterwarnings("ignore:The projector is untrained")
def test_phi3_stops_before_it_would_read_the_prompt_again_without_its_media(tiny):
    lengths = {"max_position_embeddings": 256, "original_max_position_embeddings": 64}
    vlm = VideoLM.attach(tiny, *tiny_language_model("phi3", pad_token_id=0, **lengths))
    assert vlm.context_length == 64
    assert vlm.ask(noise(56, 56), "What?", max_new_tokens=6)
    with pytest.raises(ValueError, match="room for 4 tokens"):
        vlm.ask(noise(56, 56), "What?", max_new_tokens=60)
