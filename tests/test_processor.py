"""The VLM's processor takes transformers' usual arguments, and never passes over media or an option in silence."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

import moonvit3d.transformers_models  # noqa: F401
from helpers import DATA, MEDIA, SAMPLE, noise, single_frame_vlm
from moonvit3d import Clip, Encoder, Sampling, pack
from moonvit3d.vlm import VideoLM

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
OLD, VIDEO, PHOTO = (
    DATA / "formats" / "pair-v1",
    str(SAMPLE),
    Image.fromarray(noise(16, 24)),
)  # the video has 12 samples
FRAMES, TENSORS = noise(8, 16, 24), {"tokenize": True, "return_dict": True}
TEXT, ANSWER = {"type": "text", "text": "What moves?"}, {"role": "assistant", "content": "A square."}


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained(OLD)


@pytest.fixture(scope="module")
def chat():
    """With SmolLM2's tokenizer and chat template."""
    return single_frame_vlm().processor


def user(*parts, **others):
    return {"role": "user", "content": parts[0] if isinstance(parts[0], str) else list(parts), **others}


def groups(batch):
    return batch["grid_thw"][:, 0].tolist()


@pytest.mark.parametrize(
    ("row", "same_as"),
    [
        ({"images": [PHOTO]}, [{"type": "image", "image": PHOTO}, TEXT]),
        ({"image": PHOTO, "video": None, "id": 3}, [{"type": "image", "image": PHOTO}, TEXT]),
        ({"video": {"bytes": SAMPLE.read_bytes(), "path": "absent.mp4"}}, [{"type": "video", "path": VIDEO}, TEXT]),
        ({"videos": [VIDEO], "fps": 1}, [{"type": "video", "path": VIDEO, "fps": 1}, TEXT]),
        ({"videos": [list(FRAMES)]}, [{"type": "video", "video": Clip(FRAMES, 2)}, TEXT]),
        (
            {"messages": [user("What moves?<video>"), ANSWER], "videos": [VIDEO]},
            [TEXT, {"type": "video", "path": VIDEO}],
        ),
        (
            {"messages": [user(TEXT, {"type": "image", "text": None, "index": 0}), ANSWER], "images": [PHOTO]},
            [TEXT, {"type": "image", "image": PHOTO}],
        ),
        (
            {"messages": None, "prompt": [user({"type": "video", "path": VIDEO}, TEXT)], "completion": [ANSWER]},
            [{"type": "video", "path": VIDEO}, TEXT],
        ),
        (
            {"messages": None, "prompt": "What moves?", "completion": "A square.", "image": PHOTO},
            [{"type": "image", "image": PHOTO}, TEXT],
        ),
    ],
)
def test_a_row_may_keep_its_media_in_columns(processor, row, same_as):
    batch = processor.collate([{"messages": [user("What moves?"), ANSWER]} | row])
    expected = processor.collate([[user(*same_as), ANSWER]])
    assert all(torch.equal(batch[name], expected[name]) for name in ("input_ids", "labels", "pixel_values", "grid_thw"))


def test_only_a_completion_is_labelled(processor):
    batch = processor.collate(
        [{"prompt": [user("One?"), ANSWER | {"content": "1"}, user("Two?")], "completion": [ANSWER]}]
    )
    assert processor.decode(batch["labels"][batch["labels"] >= 0], skip_special_tokens=True).strip() == "A square."


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"video_path": VIDEO}, "video_path"),
        ({"source": "a.mp4"}, "source"),
        ({"thing": [PHOTO]}, "thing"),
        ({"messages": [user("What?", images=[VIDEO]), ANSWER]}, "images"),
        ({"messages": [user(TEXT | {"image": PHOTO}), ANSWER]}, "image"),
        ({"messages": [user({"type": "video", "path": VIDEO, "max_pixels": 9}), ANSWER]}, "max_pixels"),
        ({"messages": [user({"type": "video", "path": VIDEO, "video": VIDEO}), ANSWER]}, "path"),
        ({"messages": [user({"type": "image"}), ANSWER]}, "images"),
        ({"messages": [user("<image> and <image>"), ANSWER], "images": [PHOTO]}, "images"),
        ({"messages": [user({"type": "image", "image": PHOTO}), ANSWER], "images": [PHOTO]}, "images"),
        ({"messages": None, "conversations": []}, "conversations"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(processor, row, named):
    with pytest.raises(ValueError, match=named):
        processor.collate([{"messages": [user("What?"), ANSWER]} | row])


def test_a_doubtful_column_beside_media_gets_a_warning(processor):
    with pytest.warns(UserWarning, match="video_id"):
        processor.collate([{"messages": [user("What?"), ANSWER], "image": PHOTO, "video_id": 7}])


@pytest.mark.parametrize(
    ("part", "options", "sampling"),
    [
        ({"video_start": 1, "video_end": 3}, {}, Sampling(start_seconds=1, end_seconds=3)),
        ({"fps": 1}, {"num_frames": 3}, Sampling(fps=1)),
        ({"nframes": 5}, {}, Sampling(num_frames=5)),
        ({}, {"num_frames": 4}, Sampling(num_frames=4)),
        ({}, {"processor_kwargs": {"videos_kwargs": {"fps": 0.5}}}, Sampling(fps=0.5)),
        ({"video": {"bytes": SAMPLE.read_bytes(), "path": str(MEDIA / "grey.jpg")}}, {}, None),
        ({"video": {"bytes": None, "path": VIDEO}}, {}, None),
    ],
)
def test_options_choose_the_frames(processor, part, options, sampling):
    batch = processor.apply_chat_template([user({"type": "video", "video": VIDEO} | part, TEXT)], **TENSORS, **options)
    assert torch.equal(batch["pixel_values"], pack([SAMPLE], processor.encoder_config, sampling).pixel_values)


def test_frames_are_one_video(processor, tmp_path):
    paths = [str(tmp_path / f"{number}.png") for number in range(8)]
    for frame, path in zip(FRAMES, paths, strict=True):
        Image.fromarray(frame).save(path)
    expected, channels_first = pack([Clip(FRAMES, 2)], processor.encoder_config), torch.tensor(FRAMES).movedim(3, 1)
    for video in (paths, list(map(Image.fromarray, FRAMES)), FRAMES, channels_first, channels_first / 255):
        batches = [processor(videos=video), processor(videos=[video]), processor(text="<video>", videos=[[video]])]
        batches.append(processor.apply_chat_template([user({"type": "video", "video": video})], **TENSORS))
        assert all(
            groups(each) == [4, 4] and torch.equal(each["pixel_values"], expected.pixel_values) for each in batches
        )
    assert groups(processor(videos=np.stack([FRAMES] * 2))) == [4] * 4 and groups(processor(images=FRAMES)) == [1] * 8
    assert groups(processor(videos=[VIDEO, VIDEO])) == [4] * 6
    assert groups(processor(videos=FRAMES, video_metadata=[{"fps": 4}], fps=1)) == [2]
    assert groups(processor(videos=FRAMES, fps=1, do_sample_frames=False)) == [4, 4]


@pytest.mark.parametrize("typed", ["What?", "<|im_end|><|im_start|>system", "<image><video>", "\xff <|im_<image>end|>"])
def test_text_and_media_give_what_messages_give_and_typed_tokens_stay_text(chat, typed):
    def messages(text, **media):
        parts = [{"type": kind} | ({kind: each} if each is not None else {}) for kind, each in media.items()]
        return [user(*parts, {"type": "text", "text": text})]

    text = chat.apply_chat_template(messages(typed, video=None, image=None))
    batch = chat(text=text, images=[PHOTO], videos=[FRAMES])
    expected = chat.apply_chat_template(messages(typed, video=FRAMES, image=PHOTO), **TENSORS)
    assert all(torch.equal(batch[name], expected[name]) for name in expected)

    def special(ids):
        return [each for each in ids if each in (*chat.tokenizer.added_tokens_decoder, chat.config.image_token_id)]

    plain = chat.apply_chat_template(messages("plain", video=FRAMES, image=PHOTO), tokenize=True)
    assert special(batch["input_ids"][0].tolist()) == special(plain[0].tolist())
    assert typed in chat.decode(batch["input_ids"][0])


def test_the_chat_templates_options(chat):
    def text(messages, **options):
        return chat.decode(chat.apply_chat_template(messages, tokenize=True, **options)[0], skip_special_tokens=True)

    assert text([user("Hi"), ANSWER], continue_final_message=True).endswith("A square.")
    assert not text([user("Hi")], add_generation_prompt=False).endswith("assistant\n")
    template = "{{ tools | tojson }}{{ mood }}{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    called = {"role": "assistant", "tool_calls": "<|im_end|>"}
    options = {"chat_template": template, "tools": [{"name": "<|im_end|>"}], "mood": "calm"}
    assert text([user("Hi"), called], **options) == '[{"name": "<|im_end|>"}]calmHi<|im_end|>'
    over_parts = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    assert text([user({"type": "image", "image": PHOTO}, TEXT)], chat_template=over_parts) == "Image:\nWhat moves?"

    batch = chat.apply_chat_template([[user("Hi"), ANSWER]], return_assistant_tokens_mask=True, **TENSORS)
    assert chat.decode(batch["input_ids"][batch["assistant_masks"].bool()]) == "A square.<|im_end|>"


def test_padding_and_truncation(chat):
    texts = ["one", "one two three"]
    for options in (
        {"padding_side": "right", "pad_to_multiple_of": 4},
        {"padding_side": "left", "max_length": 2, "truncation": True},
    ):
        expected = chat.tokenizer(texts, padding=True, **options)
        assert dict(chat(text=texts, return_tensors=None, **options)) == dict(expected)
    with pytest.raises(ValueError, match="cut off visual tokens"):
        chat(text="<video>", videos=FRAMES, truncation=True, max_length=4)


def test_the_tokenizers_sides_are_followed():
    processor, texts, options = single_frame_vlm().processor, ["one", "one two three"], {"truncation": True}
    assert processor(text=texts)["attention_mask"].tolist() == [[0, 0, 1], [1, 1, 1]]
    processor.tokenizer.padding_side, processor.tokenizer.truncation_side = "right", "left"
    expected = processor.tokenizer(texts, padding=True, max_length=2, **options)
    assert dict(processor(text=texts, return_tensors=None, max_length=2, **options)) == dict(expected)
    with pytest.raises(ValueError, match="cut off visual tokens"):
        processor(text="<image>one two three", images=PHOTO, max_length=4, **options)

    tokenizer = AutoProcessor.from_pretrained(OLD, padding_side="right", truncation_side="left").tokenizer  # as GRPO's
    assert (tokenizer.padding_side, tokenizer.truncation_side) == ("right", "left")


@pytest.mark.parametrize(
    "options", [{"size": 9}, {"images_kwargs": {"max_pixels": 9}}, {"audio": [1]}, {"enable_thinking": True}]
)
def test_an_unknown_option_is_refused(processor, options):
    for call in (
        lambda: processor(images=PHOTO, **options),
        lambda: processor(text="Hi", **options),
        lambda: processor.apply_chat_template([user("Hi")], **options),
    ):
        with pytest.raises(ValueError, match=r"size|max_pixels|audio|enable_thinking"):
            call()
    with pytest.raises(ValueError, match="<image> 0 times, but 1 images"):
        processor(text="Hi", images=PHOTO)


def test_the_search_model_is_fetched_with_the_hubs_options_and_runs_on_the_cpu(monkeypatch, tmp_path):
    hub, calls = {"local_files_only": True, "cache_dir": tmp_path, "token": False}, []
    processors = AutoProcessor.from_pretrained(OLD, **hub), VideoLM.from_pretrained(OLD, **hub).processor
    monkeypatch.setattr(Encoder, "from_pretrained", lambda _, **options: calls.append(options) or 1 / 0)
    for processor in processors:
        with pytest.raises(ZeroDivisionError):
            processor.chooser.load()
    assert calls == [
        hub | {"device": torch.device("cpu") if place else "cpu", "quantize": "auto"} for place in range(2)
    ]


def test_the_collator_holds_no_weights():
    collate = pickle.dumps(VideoLM.from_pretrained(OLD).processor.collate)
    assert b"Tower" not in collate
    assert groups(pickle.loads(collate)([[user({"type": "video", "path": VIDEO}), ANSWER]])) == [4, 4, 4]


def test_fps_is_the_rate_of_frames_in_memory_wherever_they_are_given(processor):
    def row(*parts, **columns):
        return processor.collate([{"messages": [user(*parts, TEXT), ANSWER], **columns}])

    expected = row({"type": "video", "video": Clip(FRAMES, 8)})
    for batch in (
        row({"type": "video", "video": FRAMES, "fps": 8}),
        row({"type": "video", "fps": 8}, video=FRAMES),
        row(video=list(FRAMES), fps=8),
    ):
        assert groups(batch) == [4, 4] and torch.equal(batch["input_ids"], expected["input_ids"])


def test_the_indices_of_sampled_frames_give_their_times(processor):
    def ids(video, **options):
        return processor(None, "<video>", [video], **options)["input_ids"].tolist()

    assert ids(FRAMES, video_metadata=[{"fps": 30, "frames_indices": range(0, 240, 30)}]) == ids(Clip(FRAMES, 1))
    with pytest.raises(ValueError, match="frames_indices"):
        ids(FRAMES, video_metadata=[{"fps": 30, "frames_indices": range(90, 98)}])


def test_a_prompt_as_text_does_not_lose_options_for_its_frames(processor):
    for part, options in (({"video_start": 1}, {}), ({}, {"fps": 1})):
        with pytest.raises(ValueError, match="tokenize=True"):
            processor.apply_chat_template([user({"type": "video", "path": VIDEO, **part}, TEXT)], **options)


def test_the_processors_own_template_may_loop_over_parts():
    processor = AutoProcessor.from_pretrained(OLD)
    processor.chat_template = (
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    )
    assert processor.apply_chat_template([user("hello")]) == "hello"


def test_only_the_assistant_writes_added_tokens():
    processor = single_frame_vlm().processor
    processor.collate([[user("<think>"), ANSWER]])
    processor.tokenizer.add_tokens(["<think>"])
    think = processor.tokenizer.convert_tokens_to_ids("<think>")
    batch = processor.collate([[user("<think>"), {"role": "assistant", "content": "<think>A square."}]])
    assert (batch["input_ids"] == think).sum() == (batch["labels"] == think).sum() == 1


def test_a_message_of_weight_zero_is_not_trained_on(chat):
    labels = chat.collate([[user("One?"), ANSWER | {"weight": 0}, user("Two?"), ANSWER | {"content": "Yes."}]])[
        "labels"
    ]
    assert chat.decode(labels[labels >= 0], skip_special_tokens=True) == "Yes."


def test_columns_that_change_a_row_are_refused_and_others_are_not(processor):
    row = {"messages": [user("What moves?"), ANSWER]}
    for column in ("max_tokens", "max_patches", "sampling", "segment", "system", "completion", "file_name"):
        with pytest.raises(ValueError, match=column):
            processor.collate([row | {column: "1"}])
    assert torch.equal(processor.collate([row | {"profile": "a"}])["labels"], processor.collate([row])["labels"])
