"""The embeddings route, and how requests share the model."""

import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import openai
import psutil
import pytest
import torch

import faulty_decoder
from helpers import K25, MEDIA, SAMPLE, listening_hosts, posix_only, relative_error, run_cli, tiny_siglip
from moonvit3d import Encoder, Sampling
from moonvit3d.index import build_index
from moonvit3d.inference.jobs import search_job
from moonvit3d.inference.pipeline import embed_each
from moonvit3d.media import opening
from moonvit3d.sampling import search_sampling
from moonvit3d.serve import app
from servers import connected, held, serving, user, wait_until

IMAGE = MEDIA / "grey.jpg"
ENDLESS = {"messages": [user(SAMPLE)], "sampling": {"fps": 100_000}}  # 150,000 groups
NO_LIMITS = {"frames": 10**7, "tokens": 10**9}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    tiny_siglip(folder := tmp_path_factory.mktemp("siglip"))
    return Encoder.from_pretrained(folder, device="cpu")


@pytest.fixture(scope="module")
def served(encoder):
    with serving(encoder) as served:
        yield served


def vectors(response):
    return torch.tensor([each.embedding for each in response.data])


@pytest.mark.parametrize("encoding_format", [openai.omit, "float"])  # by default, the client asks for base64
def test_texts(served, encoder, encoding_format):
    texts = [f"a cat {number} 猫" for number in range(20)]
    response = served.client.embeddings.create(model="any", input=texts, encoding_format=encoding_format)
    assert relative_error(vectors(response), encoder.encode_text(texts)) < 1e-5
    assert ([each.index for each in response.data], response.model) == (list(range(20)), "tiny")
    for one in (served.client.embeddings.create(model="any", input=texts[0]), served.embed(texts[0])):
        assert relative_error(vectors(one), vectors(response)[:1]) < 1e-5


def test_media_get_the_vectors_of_a_new_index(served, encoder, tmp_path):
    import pandas as pd

    build_index(shutil.copy(SAMPLE, tmp_path), tmp_path / "index", encoder)
    rows = pd.read_parquet(tmp_path / "index")
    response = served.embed(IMAGE, SAMPLE, groups=True, encoding_format="float")
    groups = response.data[1].groups
    assert [(each["start_seconds"], each["end_seconds"]) for each in groups] == list(
        zip(rows["start_seconds"], rows["end_seconds"], strict=True)
    )
    assert (len(groups), groups[-1]["end_seconds"]) == (12, 6)
    indexed = torch.tensor([row.tolist() for row in rows["embedding"]])
    assert relative_error(torch.tensor([each["embedding"] for each in groups]), indexed) < 1e-5

    jobs = [search_job(each, search_sampling(None, encoder.config), encoder.config) for each in (IMAGE, SAMPLE)]
    expected = [result.embedding for result in embed_each(encoder.model, jobs)]
    assert relative_error(vectors(response), torch.stack([each.vector for each in expected])) < 1e-5
    assert response.usage.prompt_tokens == sum(each.tokens_per_group.sum() for each in expected)


def test_a_requests_sampling_is_laid_over_the_servers(tiny):
    with serving(tiny, sampling=Sampling(fps=1, max_patches=8)) as served:
        for asked, used in [({}, {"fps": 1}), ({"num_frames": 3}, {"num_frames": 3}), ({"fps": 4}, {"fps": 4})]:
            expected = tiny.encode(SAMPLE, Sampling(max_patches=8, **used)).vector
            assert relative_error(vectors(served.embed(SAMPLE, sampling=asked))[0], expected) < 1e-5
        with pytest.raises(openai.BadRequestError, match="no text encoder"):
            served.embed("a cat")
        with pytest.raises(openai.BadRequestError, match="no language model"):
            served.chat(user("Hello."))


@pytest.mark.filterwarnings("ignore::moonvit3d.MediaWarning")
def test_a_files_warnings_reach_the_client(served):
    assert "only the first of" in served.embed(MEDIA.with_name("media-reports") / "multipage.tif").data[0].warnings[0]


def test_the_other_routes(served):
    assert [model.id for model in served.client.models.list()] == ["tiny"]
    assert served.http.get("/health").json() == {"status": "ok"}
    assert "openapi.json" in served.http.get("/docs").text
    specification = served.http.get("/openapi.json").json()
    assert {"/v1/embeddings", "/v1/chat/completions"} < specification["paths"].keys()
    assert "max_patches" in specification["components"]["schemas"]["Sampling"]["properties"]
    assert served.http.get("/v1/nothing").json()["error"]["type"] == "invalid_request_error"


def test_requests_share_batches_and_a_bad_one_fails_alone(tiny):
    inputs = [IMAGE] * 8 + [MEDIA / "truncated.jpg", MEDIA / "truncated_half.mp4", b"text"]
    with serving(tiny) as served, ThreadPoolExecutor(len(inputs)) as pool:
        with held(tiny.model.tower):
            replies = [pool.submit(served.embed, each) for each in inputs]
            wait_until(lambda: served.metric("requests_total", status="400") >= 2)
            wait_until(lambda: served.metric("active_requests") + served.metric("requests_total") == len(inputs))
            time.sleep(0.2)  # lets them decode
        for reply in replies[:8]:
            assert relative_error(vectors(reply.result())[0], tiny.encode(IMAGE).vector) < 1e-5
        for reply in replies[8:]:
            assert reply.exception().body["message"].startswith("messages[0].content[0]: ")
        assert served.metric("batches_total") < served.metric("groups_total") == 8


def test_a_failure_in_the_model_ends_only_its_own_request(tiny, caplog):
    def fail_on_video(_, arguments):
        if arguments[1][:, 0].max() > 1:
            raise RuntimeError("a secret")

    with serving(tiny) as served, tiny.model.tower.register_forward_pre_hook(fail_on_video):
        with pytest.raises(openai.InternalServerError) as failure:
            served.embed(SAMPLE)
        assert "a secret" in caplog.text and "a secret" not in str(failure.value)
        assert len(served.embed(IMAGE).data) == 1


def test_a_long_video_starves_nobody_and_stops_when_its_client_leaves(tiny):
    with serving(tiny, NO_LIMITS) as served:
        with served.impatient("/v1/embeddings", ENDLESS):
            wait_until(lambda: served.metric("groups_total"))
            assert len(served.embed(IMAGE).data) == 1
            wait_until(lambda: served.metric("active_requests") == 1)
        wait_until(lambda: served.metric("requests_total", status="499"))
        served.embed(IMAGE)  # follows any batch that was running
        groups = served.metric("groups_total")
        served.embed(IMAGE)
        assert (served.metric("groups_total"), served.metric("active_requests")) == (groups + 1, 0)


def test_probing_stops_when_the_client_leaves(tiny, monkeypatch):
    def children_are_busy():
        children = psutil.Process().children(recursive=True)
        time.sleep(0.1)
        with suppress(psutil.NoSuchProcess):
            return any(child.status() == psutil.STATUS_RUNNING for child in children)

    monkeypatch.setattr(opening, "_open_content", faulty_decoder.open_by_content)
    with serving(tiny) as served:
        with served.impatient("/v1/embeddings", {"messages": [user(b"spin")]}):
            wait_until(children_are_busy)
        wait_until(lambda: served.metric("requests_total", status="499"))
        assert not all(children_are_busy() for _ in range(30))


def test_a_full_queue_gives_429(tiny):
    with serving(tiny, {"requests": 1}) as served, ThreadPoolExecutor() as pool:
        with held(tiny.model.tower) as entered:
            first = pool.submit(served.embed, IMAGE)
            assert entered.wait(60)
            with pytest.raises(openai.RateLimitError) as refusal:
                served.embed(IMAGE)
            assert (refusal.value.type, refusal.value.response.headers["retry-after"]) == ("rate_limit_error", "1")
            assert served.http.get("/health").is_success
        assert len(first.result().data) == 1


@posix_only
def test_the_command_binds_loopback_and_finishes_its_work_on_sigterm(tiny):
    options = "--model", K25, "--port", "0", "--device", "cpu", "--dtype", "float32", "--fps", "30", "--workers", "2"
    command = [sys.executable, "-m", "moonvit3d", "serve", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr.readline() == f"Loading {K25}\n"
            port = httpx.URL(process.stderr.readline().split()[-1]).port
            assert listening_hosts(psutil.Process(process.pid)) == {"127.0.0.1"}
            with connected(port) as served, ThreadPoolExecutor() as pool:
                reply = pool.submit(served.embed, SAMPLE)
                wait_until(lambda: served.metric("active_requests") or reply.done())
                process.send_signal(signal.SIGTERM)
                assert relative_error(vectors(reply.result())[0], tiny.encode(SAMPLE, Sampling(fps=30)).vector) < 1e-5
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_the_command_takes_the_fastest_precision_and_a_key_from_the_environment(capsys, monkeypatch):
    calls = []
    monkeypatch.setattr(app, "serve", lambda *arguments: calls.append(arguments))
    monkeypatch.setenv("MOONVIT3D_API_KEY", "secret")
    assert run_cli(capsys, "serve", "--host", "0.0.0.0", "--device", "cpu")[0] == 0
    ((_, loading, settings),) = calls
    assert (loading["quantize"], settings.api_key, "secret" in repr(settings)) == ("auto", "secret", False)
