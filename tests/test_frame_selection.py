"""Long videos for a VLM that knows only frames: which frames it is shown, and what is computed only once."""

import numpy as np
import pytest
import torch

from helpers import relative_error, single_frame_vlm
from material import photo, write_video
from moonvit3d import Sampling
from moonvit3d.vlm import YesNo, generation
from moonvit3d.vlm.selection import named_times
from servers import serving, user

THINGS = ["chelsea.png", "coffee.png", "rocket.jpg"]  # for 20, 4 and 20 seconds


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Every frame moves. Each thing is seen in several views."""
    pictures = [np.asarray(photo(name).resize((160, 160))) for name in THINGS]
    frames = [pictures[(k >= 40) + (k >= 48)][k % 2 * 8 :, k // 2 % 3 * 16 :][:128, :128] for k in range(88)]
    return write_video(tmp_path_factory.mktemp("long") / "long.mp4", frames, fps=2)


@pytest.fixture(scope="module")
def vlm(siglip):
    return single_frame_vlm(context=900, search_model=siglip)


def times(vlm, video, question, **options):
    return vlm.ask(video, question, max_new_tokens=2, **options).looked_at.get(0)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What happens at 1:10?", [(70, 70)]),
        ("At 01:02:03.5, who speaks?", [(3723.5, 3723.5)]),
        ("from 1:10 to 1:20", [(70, 80)]),
        ("Between 10 and 20 seconds?", [(10, 20)]),
        ("from 2-3 minutes", [(120, 180)]),
        ("Who is there 17 seconds in?", [(17, 17)]),
        ("Compare 0:05 and 2:00.", [(5, 5), (120, 120)]),
        ("around the 90-second mark", [(90, 90)]),
        ("at 1 minute 10 seconds", [(70, 70)]),
        ("in the first 5 seconds, or the last 2 minutes", [(0, 5), (3880, 4000)]),
        ("after 1:00:00", [(3600, 4000)]),
        ("until 0:30, and from 1:00:00 on", [(0, 30), (3600, 4000)]),
        ("after 0:10 and before 0:20", [(10, 20)]),
        ("before 0:10 or after 0:20", [(0, 10), (20, 4000)]),
        ("Who has come by 0:30?", [(0, 30)]),
        ("10-20 seconds in", [(10, 20)]),
        ("at 1 minute 30?", [(90, 90)]),
        ("Did the kiss last 5 seconds? Did she win by 5 seconds?", []),
        ("Is it around 30 seconds long, after the 2 second pause, near 2 second-hand cars?", []),
        ("Is a motorcycle at the starting grid?", []),
        ("Who leads at 50m?", []),
        ("Is it set at 1950s prices, at 5 hz, at the last minute?", []),
        ("Does it take 2 to 3 minutes?", []),
        ("Does he run for 5 seconds at 3:30 pm with 2 to 3 men?", []),
        ("at 9:00:00", []),
    ],
)
def test_times_in_a_question(question, expected):
    assert named_times(question, 0, 4000) == expected


def test_a_time_selects_its_frames_without_a_search_model(video):
    vlm = single_frame_vlm(context=900, search_model="/no/such/model")
    assert times(vlm, video, "What is at 0:21?") == [21, 21.5, 22]
    assert times(vlm, video, "What is shown from 10 to 11 seconds?") == [10, 10.5, 11]
    assert times(vlm, video, "What?", sampling=Sampling(end_seconds=3)) is None  # that fits whole
    assert times(vlm, video, "What is at 0:01?", sampling=Sampling(end_seconds=3)) == [1, 1.5, 2]
    spread = times(single_frame_vlm(context=900), video, "Is there coffee?")
    assert (len(spread), spread[0] < 3, spread[-1] > 41) == (16, True, True)


@pytest.mark.parametrize(
    "asked", [Sampling(max_tokens=200), Sampling(num_frames=8), Sampling(frames_per_group=4, fps=1)]
)
def test_an_explicit_budget_is_obeyed(vlm, video, asked):
    assert times(vlm, video, "What is at 0:21?", sampling=asked) is None


def test_a_question_finds_its_frames_and_a_summary_sees_every_scene(vlm, video, siglip):
    def scenes(seconds):
        return [(each >= 20) + (each >= 24) for each in seconds]

    assert scenes(times(vlm, video, "Is there a cup of coffee?")).count(1) >= 4
    assert set(scenes(times(vlm, video, "Summarise it."))) == {0, 1, 2}
    with siglip.model.tower.register_forward_hook(lambda *_: pytest.fail("It was ranked before.")):
        cat, rocket = vlm.decide(video, [YesNo("Is there a cat?"), YesNo("Is there a rocket?")])
    assert min(scenes(cat.looked_at[0]).count(0), scenes(rocket.looked_at[0]).count(2)) >= 4
    assert vlm.decide(video, [YesNo("Is there a rocket?")]) == [rocket]


def test_the_best_matches_are_shown_whatever_else_a_question_says(vlm, video):
    def coffees(seconds):
        return sum(20 <= each < 24 for each in seconds)

    assert coffees(times(vlm, video, "Is the cup of coffee beside overalls, at the starting grid?")) >= 4
    later = times(vlm, video, "Is there a cup of coffee after 0:10?")
    assert coffees(later) >= 4 and min(later) >= 10
    messages = [
        user(video, "Is there a cat?"),
        {"role": "assistant", "content": "Yes."},
        user("Does it show a coffee?"),
    ]
    shown = vlm.chat(messages, max_new_tokens=1).looked_at[0]
    assert coffees(shown) >= 4 and set(times(vlm, video, "Is there a cat?")) <= set(shown)


def test_a_follow_up_reuses_the_frames_and_the_key_value_cache(video, monkeypatch):
    monkeypatch.setattr(generation, "_PREFILL_TOKENS", 50)
    vlm, calls = single_frame_vlm(context=900), []
    messages = [user(video, "What is at 0:21?")]
    messages += [
        {"role": "assistant", "content": vlm.chat(messages, max_new_tokens=4)},
        user("What colour is it at 0:21?"),
    ]
    inputs = vlm.processor.apply_chat_template(messages, tokenize=True, return_dict=True)
    expected = vlm.model.generate(**inputs, max_new_tokens=6)[0, -6:]

    vlm.encoder.model.tower.register_forward_hook(lambda *_: pytest.fail("They were encoded before."))
    vlm.language_model.register_forward_hook(lambda *call: calls.append(call[2:]), with_kwargs=True)
    answer = vlm.chat(messages, max_new_tokens=6)
    assert (answer, answer.looked_at) == (vlm.tokenizer.decode(expected).strip(), {0: [21, 21.5, 22]})
    (arguments, _), (_, reused), *_ = calls  # what is new, and then the last token of the prompt
    assert arguments["inputs_embeds"].shape[1] < 36 < inputs["input_ids"].shape[1] / 3
    assert relative_error(reused.logits[0, -1], vlm.language_model(**vlm.prepare(messages)).logits[0, -1]) < 1e-5

    with torch.no_grad():
        vlm.language_model.model.layers[0].mlp.up_proj.weight.mul_(2)
    calls.clear()
    vlm.chat(messages, max_new_tokens=1)
    assert sum(arguments["inputs_embeds"].shape[1] for arguments, _ in calls) == inputs["input_ids"].shape[1]


def test_the_server_says_what_it_looked_at_or_coarsened(video):
    with serving(vlm := single_frame_vlm(context=900)) as served:
        reply = served.chat(user(video, "What is at 0:21?"))
        assert reply.looked_at == {"messages[0].content[0]": [21, 21.5, 22]}
        assert reply.choices[0].message.content == vlm.ask(video, "What is at 0:21?", max_new_tokens=8)
        assert served.metric("groups_total") == 3
        with pytest.warns(UserWarning, match="max_tokens"):
            first, *_ = served.chat(user(video), stream=True, extra_body={"sampling": {"frames_per_group": 2}})
        assert "so it is sampled with max_tokens=" in first.warnings[0]
