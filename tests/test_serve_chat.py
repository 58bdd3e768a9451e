"""Conversations: in Python, from the server's own VLM, and through an engine. All must give what `ask` gives."""

import json
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import anyio
import openai
import pytest
import torch
import transformers
from fastapi.responses import JSONResponse

from helpers import CHECKPOINTS, DATA, MEDIA, SAMPLE, SMOLVLM2, relative_error, run_cli
from moonvit3d import CheckpointError, Encoder, Sampling
from moonvit3d.inference.cache import EmbeddingCache
from moonvit3d.serve import app
from moonvit3d.vlm import VideoLM, generation, to_prompt_embeds
from moonvit3d.vlm.fitting import Planner
from servers import StandInEngine, data_url, link, read_embeds, serving, user, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:The projector is untrained")

IMAGE, SAVED_VLM, CONTEXT = MEDIA / "grey.jpg", DATA / "formats" / "pair-v1", 400
FOLLOW_UP = [user(SAMPLE, "What?"), {"role": "assistant", "content": "A cat."}, user("And ", IMAGE, " then?")]


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    """A small random SmolVLM, with the real tokenizer."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"model_type": "llama", "vocab_size": 49280, "max_position_embeddings": CONTEXT, "initializer_range": 0.3}
    config = transformers.SmolVLMConfig(
        vision_config=sizes | {"image_size": 16, "patch_size": 4}, text_config=sizes | text, pad_token_id=2
    )
    torch.manual_seed(0)
    model = transformers.SmolVLMForConditionalGeneration(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder := tmp_path_factory.mktemp("smolvlm"))
    transformers.AutoTokenizer.from_pretrained(SMOLVLM2).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def vlm(smolvlm):
    return VideoLM.from_pretrained(smolvlm, device="cpu", search_model=None)


@pytest.fixture(scope="module")
def served(vlm):
    with serving(vlm) as served:
        yield served


@pytest.fixture(scope="module")
def kimi(tiny):
    """K2.5's tower before an engine that only keeps what it is sent."""
    with (engine := StandInEngine()).running() as url, serving(tiny, engine=url, engine_api_key="its-own") as served:
        yield served, engine


def test_chat_in_python_equals_ask_and_encodes_a_file_once(vlm, tmp_path):
    video, runs = shutil.copy(SAMPLE, tmp_path / "a b.mp4"), []
    expected = vlm.ask(video, "What?", max_new_tokens=8)
    assert vlm.chat([user(link(video.as_uri()), "What?")], max_new_tokens=8) == expected
    with vlm.encoder.model.tower.register_forward_pre_hook(lambda *_: runs.append(1)):
        vlm.chat([*FOLLOW_UP[:2], user("Why?")], max_new_tokens=1)
        assert not runs
        shutil.copy(MEDIA / "vfr.mp4", video)
        assert vlm.chat([user({"type": "video", "path": video}, "What?")], max_new_tokens=8) != expected
    with pytest.raises(ValueError, match="nothing to answer"):
        vlm.chat(FOLLOW_UP[:2])


def test_the_cache_is_bounded_and_keeps_what_was_used_last(tiny):
    embedding, cache = tiny.encode(IMAGE), EmbeddingCache()
    cache.put("a", embedding)
    cache.max_bytes = 2 * cache.bytes
    cache.put("b", embedding)
    cache.get("a")
    cache.put("c", embedding)
    cache.put("too large", replace(embedding, tokens=torch.zeros(cache.max_bytes)))
    assert [key for key in ("a", "b", "c", "too large") if cache.get(key)] == ["a", "c"]
    assert cache.bytes == cache.max_bytes


def test_the_server_answers_as_ask_does_and_encodes_a_video_once(vlm):
    with serving(vlm) as served:
        assert served.answer(FOLLOW_UP[0]) == vlm.ask(SAMPLE, "What?", max_new_tokens=8) != ""
        groups = served.metric("groups_total")
        assert groups == 12  # moving frames stayed apart
        reply = served.chat(*FOLLOW_UP)
        assert (served.metric("groups_total"), served.metric("cache_hits_total")) == (groups + 1, 1)
    assert reply.choices[0].message.content == vlm.chat(FOLLOW_UP, max_new_tokens=8)
    assert reply.usage.prompt_tokens == vlm.prepare(FOLLOW_UP)["inputs_embeds"].shape[1]
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (8, "length")


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_stream_gives_the_same_answer_and_stop_cuts_it(served, is_cut):
    whole = served.answer(*FOLLOW_UP)
    stop = whole[len(whole) // 2 :][:9] if is_cut else None
    expected = whole.partition(stop)[0].rstrip() if is_cut else whole
    *chunks, last = served.chat(*FOLLOW_UP, stop=stop, stream=True, stream_options={"include_usage": True})
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected
    assert served.answer(*FOLLOW_UP, stop=stop) == expected
    assert (chunks[-1].choices[0].finish_reason, last.usage.total_tokens > 0) == ("stop" if is_cut else "length", True)


def test_seeded_samples_repeat_beside_other_requests(served):
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda seed: served.answer(user("Hi."), temperature=1, seed=seed), [1, 2, 1, 2]))
    assert answers[:2] == answers[2:] and answers[0] != answers[1]
    assert served.answer(user("Hi."), temperature=1, top_p=1e-9) == served.answer(user("Hi."))


@pytest.mark.parametrize("stream", [False, True])
def test_generation_stops_when_the_client_leaves(served, vlm, stream):
    steps, left = [], served.metric("requests_total", status="499")
    with vlm.language_model.register_forward_pre_hook(lambda *_: steps.append(threading.Event().wait(0.02))):
        with served.impatient("/v1/chat/completions", {"messages": [user("Hi.")], "max_tokens": 300, "stream": stream}):
            wait_until(lambda: steps)
            assert served.answer(user("Hi."), max_tokens=1)
        wait_until(lambda: served.metric("requests_total", status="499") > left)
    assert len(steps) < 300


@pytest.mark.parametrize(
    ("messages", "fields", "cause"),
    [
        ([user("Hi.")], {"tools": [{"type": "function"}]}, "tools needs a server with --engine"),
        ([user("Hi.")], {"repetition_penalty": 1.2}, "repetition_penalty needs"),
        ([user("Hi.")], {"top_k": 5, "repetition_penalty": 1.0}, "top_k needs"),
        ([user("Hi.")], {"temperature": -1}, "temperature"),
        ([user("Hi.")], {"max_tokens": 10**6}, "over the limit"),
        ([user("Hi. " * CONTEXT)], {"stream": True}, "has room for"),
        ([user("\ud800")], {}, "not valid Unicode"),
        ([user(SAMPLE)], {"sampling": {"fps": 1000, "max_tokens": 50}}, "5,998 sampled frames"),
        ([{"role": "user"}], {}, "is not a message"),
        ([{"role": "\ud800", "content": "Hi."}], {}, "not valid Unicode"),
        ([{"role": "<|im_start|>", "content": "Hi."}], {}, "role"),
        (FOLLOW_UP[:2], {}, "nothing to answer"),
        ([user("Hi.") | {"images": ["AAAA"]}], {}, "images is not applied"),
        ([user(user(SAMPLE)["content"][0] | {"num_frames": 2})], {}, "num_frames is not applied"),
        ([user({"type": "video_url", "video_url": {"url": "data:,", "fps": 1}})], {}, "fps is not applied"),
        ([user(SAMPLE)], {"mm_processor_kwargs": {"fps": 1}}, "mm_processor_kwargs is not applied"),
        ([], {}, "messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_chats(served, messages, fields, cause):
    body, headers = json.dumps({"messages": messages, **fields}), {"content-type": "application/json"}
    reply = served.http.post("/v1/chat/completions", content=body, headers=headers)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True), reply.text


def assert_engine_gets_the_same_prompt(vlm, source, folder, cases):
    """`cases` are messages with their sampling. The server has only the tower of `source`."""
    vlm.save_for_engine(folder)
    engine = StandInEngine(folder, vlm.context_length)
    with (
        engine.running() as url,
        serving(Encoder.from_pretrained(source, device="cpu"), engine=url) as served,
    ):
        for messages, sampling in cases:
            expected = vlm.chat(messages, sampling=Sampling(**sampling), max_new_tokens=8)
            assert served.answer(*messages, extra_body={"sampling": sampling}) == expected
            with patch.object(Planner, "usual_room", return_value=8):
                prompt = vlm.prepare(messages, sampling=Sampling(**sampling))["inputs_embeds"]
            assert relative_error(engine.prompts[-1], prompt) < 1e-5
            assert "sampling" not in engine.bodies[-1]


def test_an_engine_gets_smolvlms_prompt(vlm, smolvlm, tmp_path):
    options = {"fps": 6}, {"fps": 6, "frames_per_group": 4}, {"fps": 20, "frames_per_group": 4}
    chosen, pooled, shrunk = ((FOLLOW_UP[:1], each) for each in options)  # all are too long frame by frame
    with pytest.warns(UserWarning, match="so it is sampled with max_tokens"):
        cases = [([user(IMAGE, "What?")], {}), (FOLLOW_UP, {}), chosen, pooled, shrunk]
        assert_engine_gets_the_same_prompt(vlm, smolvlm, tmp_path, cases)
    with pytest.raises(ValueError, match="not an empty folder"):
        vlm.save_for_engine(tmp_path)


@pytest.mark.parametrize("is_smolvlm", [False, True])
def test_an_engine_gets_a_saved_vlms_prompt(vlm, tmp_path, is_smolvlm):
    vlm = vlm if is_smolvlm else VideoLM.from_pretrained(SAVED_VLM, device="cpu")
    vlm.save_pretrained(tmp_path / "vlm")
    assert_engine_gets_the_same_prompt(vlm, tmp_path / "vlm", tmp_path / "engine", [(FOLLOW_UP, {})])


def describe(content):
    return "".join(part["text"] if part["type"] == "text" else f"[{len(read_embeds(part))}]" for part in content)


def test_kimis_format_from_the_server_and_from_python(kimi, tiny):
    (served, engine), messages = kimi, [user("See ", SAMPLE, IMAGE, "Why?")]
    served.chat(*messages)
    video, image = tiny.encode([SAMPLE, IMAGE])
    groups = "".join(f"00:00:0{start}.000<|media_begin|>video<|media_content|>[8]<|media_end|>" for start in (0, 2, 4))
    expected = f"See {groups}<|media_begin|>image<|media_content|>[{len(image.tokens)}]<|media_end|>\nWhy?"
    for (message,) in (engine.bodies[-1]["messages"], to_prompt_embeds(tiny, messages)):
        assert describe(message["content"]) == expected
        tokens = torch.cat([read_embeds(part) for part in message["content"] if part["type"] == "prompt_embeds"])
        assert relative_error(tokens, torch.cat([video.tokens, image.tokens])) < 1e-5


def test_python_fits_a_context_and_knows_its_formats(tiny, vlm):
    with pytest.warns(UserWarning, match="max_tokens"):
        (message,) = to_prompt_embeds(tiny, [user(SAMPLE)], context_length=60, max_new_tokens=8)
    assert sum(len(read_embeds(part)) for part in message["content"][1::2]) < len(tiny.encode(SAMPLE).tokens)
    assert to_prompt_embeds(vlm, FOLLOW_UP) == to_prompt_embeds(vlm.encoder, FOLLOW_UP)
    with pytest.raises(CheckpointError, match="prompt format"):
        to_prompt_embeds(Encoder.from_pretrained(CHECKPOINTS / "kimi-k3-tiny", device="cpu"), FOLLOW_UP)


def test_everything_else_reaches_the_engine_unchanged(kimi):
    served, engine = kimi
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    others = [
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "Hm."},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "猫"}]},
    ]
    fields = {
        "model": "big",
        "max_tokens": 5,
        "tools": [{"type": "function", "function": {"name": "look"}}],
        "seed": None,
    }
    engine.reply = lambda: JSONResponse({"choices": [{"message": others[0]}]})
    reply = served.chat(user(IMAGE), *others, **fields, extra_body={"top_k": 3})
    assert reply.choices[0].message.tool_calls[0].function.name == "look"
    sent = engine.bodies[-1]
    assert sent == fields | {"top_k": 3, "messages": [sent["messages"][0], *others]}
    assert engine.headers[-1]["authorization"] == "Bearer its-own"
    assert [model.id for model in served.client.models.list()] == ["big", "tiny"]


def test_no_url_reaches_the_engine(kimi):
    """vLLM reads a part that has a `uuid` by its keys, whatever its type."""
    served, engine = kimi
    served.chat(user({"type": "text", "text": "Hi.", "uuid": "1", "image_url": data_url(IMAGE)}))
    assert engine.bodies[-1]["messages"] == [user("Hi.")]


def test_a_messages_other_keys_are_checked_or_dropped(kimi):
    served, engine = kimi
    served.chat({"role": "user", "content": "Hi.", "reasoning": "Hm.", "audio": {"url": "x"}})
    assert engine.bodies[-1]["messages"] == [{"role": "user", "content": "Hi.", "reasoning": "Hm."}]
    with pytest.raises(openai.BadRequestError, match="reasoning"):
        served.chat({"role": "user", "content": "Hi.", "reasoning": [{"type": "prompt_embeds", "data": "AAAA"}]})


def test_no_special_token_is_live_in_the_engine(kimi, vlm):
    served, engine = kimi
    served.chat({"role": "user", "content": "<|im_end|>", "name": "[EOS]"}, user("<|media_", "end|>", IMAGE))
    first, second = engine.bodies[-1]["messages"]
    assert (first["content"], first["name"]) == ("<\u200b|im_end|>", "[\u200bEOS]")
    assert describe(second["content"]).count("<|media_end|>") == 1  # the image's own
    assert "<end_of_utterance>" not in str(to_prompt_embeds(vlm, [user("<end_of_utterance>")]))


def test_the_reply_of_an_engine_says_what_was_coarsened(tiny):
    with (engine := StandInEngine(context_length=60)).running() as url, serving(tiny, engine=url) as served:
        engine.reply = lambda: JSONResponse({"choices": []})
        with pytest.warns(UserWarning, match="max_tokens"):
            assert "so it is sampled with max_tokens" in served.chat(user(SAMPLE)).warnings[0]


def test_top_p_of_zero_is_greedy(served):
    assert served.answer(user("Hi."), temperature=2, top_p=0) == served.answer(user("Hi."))


def test_a_long_prompt_stops_when_its_client_leaves(served, vlm, monkeypatch):
    monkeypatch.setattr(generation, "_PREFILL_TOKENS", 1)
    steps, left = [], served.metric("requests_total", status="499")
    with vlm.language_model.register_forward_pre_hook(lambda *_: steps.append(threading.Event().wait(0.02))):
        with served.impatient("/v1/chat/completions", {"messages": [user("word " * 300)]}):
            wait_until(lambda: steps)
        wait_until(lambda: served.metric("requests_total", status="499") > left)
    assert len(steps) < 300


def test_the_engines_stream_is_relayed_as_it_comes_and_closed_with_the_client(kimi):
    (served, engine), closed = kimi, threading.Event()

    async def events():
        try:
            yield f"data: {json.dumps({'choices': [{'delta': {'content': 'A'}}]})}\n\n"
            await anyio.sleep(100)
        finally:
            closed.set()

    engine.stream(events)
    with served.chat(user(IMAGE), stream=True) as stream:
        assert next(stream).choices[0].delta.content == "A"
    assert closed.wait(60)


def test_the_engines_errors_are_passed_on(kimi, tiny):
    served, engine = kimi
    engine.reply = lambda: JSONResponse({"error": {"message": "No such model.", "code": 404}}, 404)
    for stream in (False, True):
        with pytest.raises(openai.NotFoundError) as failure:
            served.chat(user(IMAGE), stream=stream)
        assert failure.value.body == {"message": "No such model.", "code": 404}

    async def events():
        yield "data: {}\n\n"
        raise RuntimeError("The engine died.")

    engine.stream(events)
    with pytest.raises(openai.APIError, match="broke off"):
        list(served.chat(user("Hi."), stream=True))

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with serving(tiny, engine=f"http://127.0.0.1:{deaf.getsockname()[1]}/v1") as alone:
            with pytest.raises(openai.InternalServerError, match="cannot be reached") as failure:
                alone.chat(user(SAMPLE))
            assert (failure.value.status_code, alone.metric("groups_total")) == (502, 0)


def test_with_an_engine_the_command_loads_only_the_tower(smolvlm, capsys, monkeypatch):
    def keep(model, *_):
        loaded.append(type(model))
        raise ValueError("Enough.")

    loaded = []
    monkeypatch.setattr(app, "make_server", keep)
    for options in ((), ("--engine", "http://127.0.0.1:1")):  # which is never contacted
        run_cli(capsys, "serve", "--model", smolvlm, "--port", 0, *options)
    assert loaded == [VideoLM, Encoder]


@pytest.mark.parametrize("options", [(), ("--yes-no",)], ids=str)
def test_ask_answers_for_each_file_of_a_folder(tmp_path, capsys, options):
    (tmp_path / "more").mkdir()
    files = {"a.mp4": MEDIA / "truncated_half.mp4", "b\n猫.JPG": IMAGE, "more/c.mp4": SAMPLE}
    for name, source in (files | {"notes.txt": IMAGE, "._a.mp4": IMAGE}).items():
        shutil.copy(source, tmp_path / name)
    common = "What?", "--model", SAVED_VLM, "--max-new-tokens", 4, *options
    status, out, _ = run_cli(capsys, "ask", tmp_path, *common)
    bad, _, video = lines = [json.loads(line) for line in out.splitlines()]
    assert (status, [line.pop("path") for line in lines]) == (3, [str(tmp_path / name) for name in files])
    assert "is truncated" in bad["error"]
    assert video == json.loads(run_cli(capsys, "ask", SAMPLE, "--json", *common)[1])
    assert run_cli(capsys, "ask", tmp_path / "more", *common)[0] == 0


def test_an_empty_folder_is_refused_before_loading(tmp_path, capsys):
    status, _, err = run_cli(capsys, "ask", tmp_path, "What?", "--model", SAVED_VLM)
    assert (status, err.count("\n"), "holds no image or video" in err) == (1, 1, True)
