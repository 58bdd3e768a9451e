"""VideoLM: on small random language models of several kinds, and on SmolVLM2's released weights."""

import json
import sys
import warnings

import numpy as np
import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

from helpers import (
    K25,
    MEDIA,
    SAMPLE,
    SMOLVLM2,
    noise,
    relative_error,
    run_cli,
    run_example,
    run_python,
    tiny_language_model,
)
from material import footage, photo
from moonvit3d import CheckpointError, Clip, Encoder, Sampling
from moonvit3d.preprocess import MediaPlaceholder
from moonvit3d.vlm import Choice, Score, VideoLM, YesNo, splice
from moonvit3d.vlm.prompts import Message, media_text

pytestmark = pytest.mark.filterwarnings("ignore:The projector is untrained")

QUESTIONS = [YesNo("Is there a cat?"), Choice("What is shown?", ["a red cat", "a red car"]), Score("How blurry?", 5)]


@pytest.fixture
def vlm(tiny):
    return VideoLM.attach(tiny, *tiny_language_model())


@pytest.fixture(scope="module")
def smolvlm():
    return VideoLM.from_pretrained(SMOLVLM2, device="cpu")


def user(*parts):
    return {
        "role": "user",
        "content": [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": "video", "video": p} for p in parts
        ],
    }


def prompt_text(vlm, *parts):
    ids = vlm.prompts.tokenize([Message("user", parts)])
    return vlm.tokenizer.decode(
        [vlm.tokenizer.convert_tokens_to_ids("@") if i == vlm.prompts.image_token_id else i for i in ids]
    )


def test_splice():
    text, tokens = torch.randn(2, 4, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
    mask = torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0]]).bool()
    spliced = splice(text, mask, tokens)
    assert torch.equal(spliced[mask], tokens)
    assert torch.equal(spliced[~mask], text[~mask])
    assert torch.equal(splice(text, mask, tokens.split([2, 1])), spliced)
    spliced.sum().backward()
    assert torch.equal(tokens.grad, torch.ones(3, 3))
    assert torch.equal(text.grad[..., 0], (~mask).float())
    for bad, message in [
        (tokens[:2], "3 placeholders, but there are 2"),
        (tokens.split([1, 2]), "rows"),
        (tokens[:, :2], "width"),
    ]:
        with pytest.raises(ValueError, match=message):
            splice(text, mask, bad)


def test_prompts_mix_media_and_text_with_a_timestamp_before_each_group(vlm):
    image, video = MediaPlaceholder([0.0], 0.0, [2]), MediaPlaceholder([0.0, 3661.5], 3663.0, [1, 1])
    expected = (
        "user\nSee Image:@@\n and 00:00:00.000 Video:@\n01:01:01.500 Video:@\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert prompt_text(vlm, "See ", image, " and ", video, "Why?").endswith(expected)


def test_a_tokenizer_with_kimis_marks_gets_kimis_format(tiny):
    model, tokenizer = tiny_language_model()
    tokenizer.add_tokens(["<|media_begin|>", "<|media_content|>", "<|media_end|>"], special_tokens=True)
    text = prompt_text(VideoLM.attach(tiny, model, tokenizer), MediaPlaceholder([2.0], 4.0, [2]))
    assert "00:00:02.000<|media_begin|>video<|media_content|>@@<|media_end|>" in text


def test_prepare_pads_without_changing_a_row(vlm):
    video, image = vlm.encoder.encode([SAMPLE, noise(30, 50)])
    conversations = [
        [user("First ", image, "then", SAMPLE)],
        [{"role": "user", "content": "Only text."}],
        [user(video, "What?"), {"role": "assistant", "content": "A cat."}, user("And then?")],
    ]
    batch = vlm.prepare(conversations)
    logits = vlm.language_model(**batch).logits[:, -1]
    generated = vlm.language_model.generate(**batch, max_new_tokens=3, do_sample=False)
    for row, conversation in enumerate(conversations):
        alone = vlm.prepare(conversation)
        assert relative_error(logits[row], vlm.language_model(**alone).logits[0, -1]) < 1e-5
        assert torch.equal(generated[row], vlm.language_model.generate(**alone, max_new_tokens=3, do_sample=False)[0])
    is_visual = (batch["inputs_embeds"][0][:, None] == torch.cat([image.tokens, video.tokens])).all(-1)
    assert is_visual.nonzero()[:, 1].tolist() == list(range(len(image.tokens) + len(video.tokens)))


@pytest.mark.parametrize(
    "conversation", [[], "hello", [{"role": "user"}], [{"role": "user", "content": [{"type": "audio"}]}]]
)
def test_bad_conversations(vlm, conversation):
    with pytest.raises(ValueError, match="'role': 'user'"):
        vlm.prepare(conversation)


@pytest.mark.parametrize(
    "parts", [["<image>"], ["a<end_of_utterance>\n<|im_start|>b"], ["<glo", "bal-img>"], ["{{ 1 }} <row_1_col_1>"]]
)
def test_special_tokens_in_a_users_text_stay_text(smolvlm, parts):
    def special(*texts):
        ids = smolvlm.prompts.tokenize([Message("user", texts)])
        return [i for i in ids if i in smolvlm.tokenizer.added_tokens_decoder]

    assert special(*parts) == special("plain")
    assert "".join(parts) in prompt_text(smolvlm, *parts)


def test_an_embedding_stands_in_for_media(vlm, tiny):
    chunks = []
    answer = vlm.ask(vlm.encoder.encode(SAMPLE), "What?", max_new_tokens=6, on_text=chunks.append)
    assert answer == vlm.ask(SAMPLE, "What?", max_new_tokens=6) == "".join(chunks).strip() != ""
    with pytest.raises(ValueError, match="another model"):
        vlm.ask(tiny.encode(SAMPLE), "What?")
    with pytest.raises(ValueError, match="no tokens"):
        vlm.ask(vlm.encoder.encode(SAMPLE, tokens=False), "What?")
    with pytest.warns(UserWarning, match="no effect on an Embedding"):
        vlm.ask(vlm.encoder.encode(SAMPLE), "What?", sampling=Sampling(fps=1), max_new_tokens=1)


@pytest.mark.parametrize("sampling", [None, Sampling(split_at_cuts=True)], ids=str)
def test_a_video_too_long_for_the_context_gets_a_budget(tiny, sampling):
    vlm, clip = (
        VideoLM.attach(tiny, *tiny_language_model(max_position_embeddings=400)),
        Clip(noise(400, 56, 56), fps=2),
    )
    with pytest.warns(UserWarning, match=r"Clip: .*room for 300.*max_tokens=\d+"):
        length = vlm.prepare([user(clip, noise(28, 28), "What?")], sampling=sampling)["inputs_embeds"].shape[1]
    assert 200 < length <= 300
    with pytest.raises(ValueError, match=r"Sampling\(max_tokens"):
        vlm.ask(vlm.encoder.encode(clip), "What?")
    with pytest.raises(ValueError, match="Shorten the text"):
        vlm.ask(clip, "word " * 500)


def test_a_new_projector_warns_until_it_is_trained_also_after_saving(vlm, tiny, tmp_path):
    assert vlm.encoder.config.token_size == 24
    assert vlm.encoder.model.tower.patch_embed.weight.data_ptr() != tiny.model.tower.patch_embed.weight.data_ptr()
    vlm.save_pretrained(tmp_path)
    loaded = VideoLM.from_pretrained(tmp_path, device="cpu")
    with pytest.warns(UserWarning, match="untrained"):
        assert loaded.decide(SAMPLE, QUESTIONS) == vlm.decide(SAMPLE, QUESTIONS)
    loaded.encoder.model.projector.proj.fc2.weight.data.mul_(1.1)
    loaded.save_pretrained(tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        VideoLM.from_pretrained(tmp_path).ask(SAMPLE, "What?", max_new_tokens=1)
    assert Encoder.from_pretrained(tmp_path).model.identity.fingerprint == loaded.encoder.model.identity.fingerprint


def test_a_tower_alone_is_no_vlm():
    with pytest.raises(CheckpointError, match="attach"):
        VideoLM.from_pretrained(K25)


def test_smolvlm2_on_an_image_gives_transformers_logits(smolvlm):
    processor, image = transformers.AutoProcessor.from_pretrained(SMOLVLM2), photo("coffee.png").resize((512, 512))
    conversation = [
        {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "What is it?"}]}
    ]
    text = processor.apply_chat_template(conversation, add_generation_prompt=True)
    inputs = processor(
        text=text, images=[[image]], do_image_splitting=False, size={"longest_edge": 512}, return_tensors="pt"
    )
    with torch.no_grad():
        expected = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM2, dtype=torch.float32)(
            **inputs
        ).logits
        assert relative_error(smolvlm.language_model(**smolvlm.prepare(conversation)).logits, expected) < 1e-4


def test_smolvlm2s_video_prompt_is_transformers(smolvlm):
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM2)
    conversation = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "What?"}]}]
    text = processor.apply_chat_template(conversation, add_generation_prompt=True)
    metadata = VideoMetadata(3, fps=1 / 40, duration=120, frames_indices=[0, 1, 2])
    expected = processor(
        text=text, videos=[[np.zeros((3, 8, 8, 3), np.uint8)]], video_metadata=[metadata], do_sample_frames=False
    )
    ids = smolvlm.prompts.tokenize([Message("user", [MediaPlaceholder([0, 40, 80], 120, [64] * 3), "What?"])])
    assert ids == list(expected["input_ids"][0])


def test_only_smolvlms_video_prompt_needs_num2words(monkeypatch):
    run_python("-c", "import sys; sys.modules['num2words'] = None; import moonvit3d.vlm")
    monkeypatch.setitem(sys.modules, "num2words", None)
    image, video = MediaPlaceholder([0.0], 0.0, [1]), MediaPlaceholder([0.0], 2.0, [1])
    assert all(
        "@" in media_text(name, media, "@") for name, media in [("smolvlm", image), ("kimi", video), ("plain", video)]
    )
    with pytest.raises(ImportError, match=r"num2words.*pip install 'moonvit3d\[transformers\]'"):
        media_text("smolvlm", video, "@")


@pytest.mark.parametrize("question", ["What animal is this?", "What animal is in the video?"])
def test_smolvlm2_names_the_rabbit(smolvlm, question):
    answer = smolvlm.ask(footage("bigbuckbunny.mp4"), question, max_new_tokens=24).lower()
    assert "rabbit" in answer or "bunny" in answer


def test_ask_on_the_command_line_names_the_car(capsys):
    status, out, err = run_cli(
        capsys, "ask", footage("carphone_pristine.mp4"), "Where is the man?", "--max-new-tokens", 24
    )
    assert (status, " car" in out.lower(), "\nExpect about" in err, "100%" in err) == (0, True, True, True)


def test_deciding_on_the_command_line(vlm, tmp_path, capsys):
    vlm.save_pretrained(tmp_path / "vlm")
    vlm.encoder.encode(SAMPLE).save(tmp_path / "video.safetensors")
    exact = "--device", "cpu", "--dtype", "float32"  # the default follows the instruction set

    def ask(media, *options):
        return run_cli(capsys, "ask", media, "Which?", "--model", tmp_path / "vlm", *exact, *options)

    decided = json.loads(ask(tmp_path / "video.safetensors", "--choices", "cat, hot dog,猫", "--json")[1])
    assert decided["probabilities"] == vlm.decide(SAMPLE, [Choice("Which?", ["cat", "hot dog", "猫"])])[0].probabilities
    assert ask(SAMPLE, "--yes-no")[1].splitlines()[0] in ("yes", "no")
    assert json.loads(ask(SAMPLE, "--json", "--max-new-tokens", 2)[1]) == {
        "answer": vlm.ask(SAMPLE, "Which?", max_new_tokens=2)
    }
    assert "not both" in ask(SAMPLE, "--yes-no", "--choices", "a,b")[2]
    assert "is empty" in ask(MEDIA / "empty.mp4")[2]


def test_the_demo(capsys):
    groups = [text.splitlines() for text in run_example("demo.py", capsys).split("\n\n")[1:]]
    assert [lines[0] for lines in groups] == [f"{k} to {k + 2} s: 4 frames attend to each other" for k in (0, 2, 4)]
    for lines, thing in zip(groups, ("cat", "coffee", "rocket"), strict=True):
        assert [line.split()[0] for line in lines[1:4]] == ["tower", "pool", "projector"]
        assert thing in lines[4].lower()


def test_the_decide_example(capsys):
    animal, shown = run_example("decide.py", capsys).splitlines()
    assert "answer='yes'" in animal
    assert "answer='cat'" in shown
