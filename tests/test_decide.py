"""`decide`, on small random language models of several kinds."""

from itertools import permutations

import pytest
import torch

from helpers import SAMPLE, noise, tiny_language_model
from moonvit3d.vlm import Choice, Score, VideoLM, YesNo

pytestmark = pytest.mark.filterwarnings("ignore:The projector is untrained")

QUESTIONS = [
    YesNo("Is there a cat?"),
    Choice("What is shown?", ["a red cat", "a red car", "<|im_end|>"]),
    Score("How blurry is it?", 5),
    Score("How bright is it?", ["dark", "medium", "bright"]),
    YesNo("Is there a cat?"),
]


@pytest.fixture(scope="module")
def vlm(tiny):
    return VideoLM.attach(tiny, *tiny_language_model())


@pytest.mark.parametrize(
    ("kind", "changes", "shares_prefix"),
    [
        ("llama", {}, True),
        ("llama", {"attn_implementation": "eager"}, True),
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 16}, False),
        ("bloom", {}, False),
        ("mamba", {}, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ],
)
def test_questions_together_equal_each_alone(tiny, kind, changes, shares_prefix):
    model, tokenizer = tiny_language_model(kind, **changes)
    tokenizer.chat_template = None if kind == "gpt2" else tokenizer.chat_template
    vlm = VideoLM.attach(tiny, model, tokenizer)
    video, calls = vlm.encoder.encode(SAMPLE), []
    vlm.decide(video, QUESTIONS[:2])  # tries the mask, once
    model.register_forward_hook(lambda *_: calls.append(1))
    together = vlm.decide(video, QUESTIONS)
    assert (len(calls) == 2) == shares_prefix  # one run with the video and one without
    for question, decision in zip(QUESTIONS, together, strict=True):
        assert decision.probabilities == pytest.approx(vlm.decide(video, [question])[0].probabilities, abs=1e-4)
        assert sum(decision.probabilities.values()) == pytest.approx(1)
        assert decision.probabilities[decision.answer] == max(decision.probabilities.values())
    assert [list(d.probabilities) for d in together[:3]] == [["yes", "no"], list(QUESTIONS[1].options), [1, 2, 3, 4, 5]]
    assert isinstance(vlm.ask(video, "What?", max_new_tokens=2), str)


@pytest.mark.parametrize(
    "make",
    [
        lambda: YesNo(" "),
        lambda: Choice("?", "ab"),
        lambda: Choice("?", ["a"]),
        lambda: Choice("?", ["a", "a"]),
        lambda: Choice("?", [1, "1 "]),
        lambda: Score("?", 1),
    ],
)
def test_bad_questions(make):
    with pytest.raises(ValueError, match=r"text|options|levels"):
        make()


@torch.no_grad()
def log_likelihood(vlm, media, prompt, reply):
    """By the plainest route: one unmasked run for one reply."""
    parts = [*({"type": "image", "image": each} for each in media), {"type": "text", "text": prompt}]
    ids = torch.tensor(vlm.tokenizer(reply, add_special_tokens=False)["input_ids"])
    before = vlm.prepare([{"role": "user", "content": parts}])["inputs_embeds"][0]
    embeddings = torch.cat([before, vlm.language_model.get_input_embeddings()(ids[:-1])])
    logits = vlm.language_model(inputs_embeds=embeddings[None]).logits[0, -len(ids) :]
    return logits.log_softmax(1)[range(len(ids)), ids].sum()


@pytest.mark.parametrize(
    "question",
    [Choice("What?", ["cat", "cat food", "a very long way to say dog", "猫"]), Score("How much?", 12)],
    ids=["choice", "score"],
)
def test_an_option_is_scored_against_its_likelihood_with_no_media(vlm, question):
    image = vlm.encoder.encode(noise(30, 50))
    seeing, blind = (
        torch.tensor(
            [[log_likelihood(vlm, media, question.prompt, each) for each in own] for own in question.replies.values()]
        ).mean(1)
        for media in ([image], [])
    )
    for media, expected in ((image, seeing - blind), (None, blind)):
        (decision,) = vlm.decide(media, [question])
        assert list(decision.probabilities.values()) == pytest.approx(expected.softmax(0).tolist(), rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(Choice, ["polish", "Polish", "a <|im_end|>"]), (Score, ["low", "mid", "high"]), (Score, [1, 2, 3])],
)
def test_reordering_the_options_changes_nothing(vlm, kind, options):
    image = vlm.encoder.encode(noise(30, 50))
    first, *others = (vlm.decide(image, [kind("Which?", order)])[0] for order in permutations(options))
    assert all(other.probabilities == first.probabilities for other in others)
    assert list(others[-1].probabilities) == options[::-1]


def test_a_full_stop_is_scored_only_where_one_option_begins_another():
    assert Choice("What?", ["cat", "dog"]).replies["cat"] == ["Cat", "The answer is cat"]
    assert Choice("What?", ["cat", "Cat food"]).replies["cat"] == ["Cat.", "The answer is cat."]


def test_the_model_is_told_a_scale_of_numbers():
    assert Score("How much?", [10, 0.5, -2]).prompt.endswith("numbers -2, 0.5, 10.")


def test_an_option_too_long_for_the_context_is_refused(vlm):
    with pytest.raises(ValueError, match="Shorten the text"):
        vlm.decide(None, [Choice("Which?", ["cat", "word " * 3000])])
