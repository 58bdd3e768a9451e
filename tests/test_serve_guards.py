"""Who may ask, what may be read, and how much."""

import json
import os
import select
import shutil
import socket
from contextlib import suppress

import openai
import pytest

import faulty_decoder
from helpers import CHECKPOINTS, K25, MEDIA, SAMPLE, noise, run_cli
from material import write_video
from moonvit3d.media import opening
from moonvit3d.serve import app, gate, schemas
from servers import data_url, link, serving, user, wait_until

IMAGE = MEDIA / "grey.jpg"
JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A media root with one image and links, beside an image that is none of the server's business."""
    (root := tmp_path_factory.mktemp("guards") / "media").mkdir()
    (sibling := root.with_name("media-private")).mkdir()
    shutil.copy(IMAGE, root / "猫 #1?.jpg")
    shutil.copy(IMAGE, sibling / "secret.jpg")
    links = {"in": root / "猫 #1?.jpg", "out": sibling / "secret.jpg", "folder": sibling, "loop": root / "loop"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    return root


@pytest.fixture(scope="module")
def served(tiny, root):
    limits = {"body_mb": 2, "pixels": 300_000, "frames": 40, "tokens": 60, "group_patches": 200}
    with serving(tiny, limits, media_root=root) as served:
        yield served


def refusal(served, content, headers=JSON):
    """The status and message of an error in OpenAI's form, which came before any work."""
    groups = served.metric("groups_total")
    content = json.dumps(content) if isinstance(content, dict) else content
    reply = served.http.post("/v1/embeddings", content=content, headers=headers)
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert served.metric("groups_total") == groups
    return reply.status_code, reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://[::1]:1"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "localhost.site.example"}, 403),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_without_a_key_foreign_headers_are_refused(served, headers, status):
    assert served.http.get("/v1/models", headers=headers).status_code == status


def test_with_a_key(tiny):
    with serving(tiny, api_key="secret") as served:
        assert len(served.embed(IMAGE).data) == 1
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="secre").models.list()
        for header in (b"", b"secret", b"Basic secret", b"Bearer secret2", b"Bearer \xe9"):
            assert served.http.post("/v1/embeddings", headers={"Authorization": header}).status_code == 401
        assert [served.http.get(route).status_code for route in ("/metrics", "/health", "/docs")] == [401, 200, 200]
        assert served.http.get("/metrics", headers={"Authorization": "Bearer secret", "Host": "gpu.example"}).is_success
        with pytest.raises(openai.PermissionDeniedError, match="--media-root"):
            served.embed(link(IMAGE.as_uri()))


def test_files_under_the_root_are_read(served, root):
    expected = served.embed(IMAGE).data[0].embedding
    wrapped = data_url(IMAGE)[:60] + "\r\n" + data_url(IMAGE)[60:] + "\n"
    for url in ((root / "猫 #1?.jpg").as_uri(), f"file://localhost{root}/in", wrapped):
        assert served.embed(link(url)).data[0].embedding == expected


def test_all_other_files_get_one_answer(served, root):
    names = "out", "folder/secret.jpg", "../media-private/secret.jpg", "%2e%2e/media-private/secret.jpg", "../absent"
    names += ("../media-private/../media/in", "../absent/../media/in", "folder/../media/in")
    urls = [f"file://{root}/{name}" for name in (*names, "loop", "pipe", "", "in%00", "x" * 5000)]
    ((status, message),) = {refusal(served, {"messages": [user(link(url))]}) for url in urls}
    assert (status, str(root) in message) == (403, False)


def test_no_url_is_fetched(served, root):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts"
        for part, cause in [
            (link(url), "fetches no URL"),
            (link(str(root / "in")), "fetches no URL"),
            (f"#EXTM3U\n#EXTINF:1,\n{url}\n".encode(), "playlist"),
        ]:
            status, message = refusal(served, {"messages": [user(part)]})
            assert (status, cause in message) == (400, True)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("parts", "sampling", "cause"),
    [
        ([SAMPLE], {"fps": 7}, "42 sampled frames, over the limit of 40"),
        ([SAMPLE, IMAGE], {"num_frames": 40}, "content[1]: takes the request to 41 sampled frames"),
        ([SAMPLE], {"frames_per_group": 1}, "96 visual tokens, over the limit of 60"),
        ([SAMPLE], {"num_frames": 4, "max_patches": 100}, "patches in a group, over the limit of 200"),
        ([b"P5 400 400 255 "] * 2, {}, "320,000 pixels, over the limit of 300,000"),
        ([b"P5 9000 9000 255 "], {}, "9000x9000 is over the limit of 300,000 pixels"),
        ([b"1"] * 65, {}, "over the limit of 64"),
        ([SAMPLE], {"fps": -1}, "fps must be"),
        ([SAMPLE], {"fps": float("nan")}, "fps must be"),
        ([SAMPLE], {"fps": "2"}, "sampling.fps"),
        ([SAMPLE], {"speed": 2}, "sampling.speed"),
        ([SAMPLE], {"max_patches": 10**400}, "too large"),
        ([SAMPLE], {"start_seconds": 99}, "Start earlier"),
        ([SAMPLE, "a cat"], {}, "do not mix"),
        ([link("data:video/mp4;base64,@@")], {}, "not base64"),
        ([b""], {}, "is empty"),
        ([{"type": "prompt_embeds", "data": "AAAA"}], {}, "'prompt_embeds'"),
        ([{"type": "image_embeds", "image_embeds": "AAAA"}], {}, "'image_embeds'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_media_requests(served, parts, sampling, cause):
    status, message = refusal(served, {"messages": [user(*parts)], "sampling": sampling})
    assert (status, cause in message) == (400, True), message


@pytest.mark.filterwarnings("ignore::moonvit3d.MediaWarning")
def test_large_frames_are_not_decoded_even_in_the_middle_of_a_video(served, tmp_path):
    quick, frame = {"preset": "ultrafast"}, noise(1, 1).repeat(1600, 0).repeat(1600, 1)
    small = write_video(tmp_path / "small.ts", noise(4, 32, 32), fps=2, options=quick).read_bytes()
    large = write_video(tmp_path / "large.ts", [frame] * 4, fps=2, options=quick)
    for video in (
        large,
        write_video(tmp_path / "large.mp4", [frame], options=quick),
    ):
        status, message = refusal(served, {"messages": [user(video)]})
        assert (status, "limit of 300,000 pixels" in message) == (400, True), message
    with pytest.raises(openai.BadRequestError):
        served.embed(small + large.read_bytes())


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"[]", "The body"),
        (b"[" * 10**5, "parsing"),
        (b'{"input": "\xff"}', "parsing"),
        ({}, "Send either"),
        ({"input": [[1, 2]]}, "token ids, and this server takes texts. With LangChain's"),
        ({"input": [[1] * 8000] * 30}, "check_embedding_ctx_length=False"),
        ({"input": [[]] * 300_000}, "more than 200,000 values"),
        ({"input": [[]]}, "input[0]"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": "a", "dimensions": 3}, "cannot be shortened"),
        ({"messages": [{}] * 10**4}, "messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_bodies(served, body, cause):
    status, message = refusal(served, body)
    assert (status, cause in message) == (400, True), message


def test_a_body_that_is_too_large_or_no_json(served):
    assert refusal(served, b" " * (2 * 10**6 + 1))[0] == 413
    assert refusal(served, iter([b" " * 10**5] * 21))[0] == 413  # chunked, so its length is not stated
    assert refusal(served, b"{}", headers={"content-type": "text/plain"})[0] == 415


@pytest.mark.parametrize(("length", "status"), [(10**9, b"413"), (10, b"408")])
def test_a_body_that_never_comes(served, monkeypatch, length, status):
    monkeypatch.setattr(gate, "STALL_SECONDS", 0.2)
    with socket.create_connection(("127.0.0.1", served.port), timeout=60) as connection:
        head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {length}"
        connection.sendall(f"POST /v1/embeddings HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert connection.recv(100).split()[1] == status
    assert served.metric("active_requests") == 0


@pytest.mark.parametrize("filler", ["[],", '"a",', '"\\"",'])
def test_a_large_body_of_small_values_is_refused_before_it_is_parsed(monkeypatch, filler):
    monkeypatch.setattr(schemas, "from_json", None)
    with pytest.raises(ValueError, match="values"):
        schemas.parse_body(b'{"input":[' + filler.encode() * 10**6)


def test_commas_and_quotes_inside_a_text_are_no_values():
    body = {"input": ["[,{" * 10**5, 'a "b" \\', "\\", "猫"]}
    assert schemas.parse_body(json.dumps(body).encode()) == body


def test_slow_senders_keep_nobody_out_and_have_a_deadline(tiny, monkeypatch):
    head = b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n"
    head += b"Content-Type: application/json\r\n\r\n"
    with serving(tiny, {"requests": 1}) as served:
        with socket.create_connection(("127.0.0.1", served.port)) as slow:
            slow.sendall(head + b" ")
            assert served.embed(IMAGE).data
        monkeypatch.setattr(gate, "STALL_SECONDS", 0.5)
        monkeypatch.setattr(gate, "HEADER_SECONDS", 0.5)
        for start, answer in ((head, b"HTTP/1.1 408"), (head[:-4], b""), (b"", b"")):
            with socket.create_connection(("127.0.0.1", served.port), timeout=60) as slow, suppress(ConnectionError):
                slow.sendall(start)
                for _ in range(1000):
                    if select.select([slow], [], [], 0.05)[0]:
                        break
                    slow.sendall(b" " if start else b"")
                else:
                    pytest.fail("It was never cut off.")
                assert slow.recv(12) == answer


def test_shutdown_has_a_deadline(tiny, monkeypatch):
    monkeypatch.setattr(app, "SHUTDOWN_SECONDS", 0.2)
    monkeypatch.setattr(gate, "STALL_SECONDS", 1000)
    with socket.socket() as slow, serving(tiny) as served:  # which fails unless the server ends first
        slow.connect(("127.0.0.1", served.port))
        slow.sendall(
            b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Type: a/json\r\nContent-Length: 9\r\n\r\n"
        )
        assert served.http.get("/health").is_success


def test_a_decoder_that_crashes_or_hangs_costs_only_its_request(served, monkeypatch, root):
    monkeypatch.setattr(opening, "_open_content", faulty_decoder.open_by_content)
    assert "crashed the decoder" in refusal(served, {"messages": [user(b"crash")]})[1]
    left = served.metric("requests_total", status="499")
    with served.impatient("/v1/embeddings", {"messages": [user(b"spin")]}):
        wait_until(lambda: served.metric("active_requests") == 1)
        assert served.embed(IMAGE).data
    wait_until(lambda: served.metric("requests_total", status="499") > left)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--host", "0.0.0.0"), "needs an API key"),
        (("--api-key", ""), "An API key must"),
        (("--port", 70000), "--port must"),
        (("--engine", "localhost:1"), "is not a URL"),
        (("--engine", "http://127.0.0.1:1", "--model", CHECKPOINTS / "kimi-vl-tiny"), "prompt format"),
        (("--media-root", SAMPLE), "not a folder"),
        (("--limit-frames", 0), "--limit-frames must"),
        (("--workers", 0), "workers"),
        (("--fps", 0), "fps"),
    ],
)
def test_options_are_checked_before_loading(capsys, monkeypatch, options, cause):
    monkeypatch.delenv("MOONVIT3D_API_KEY", raising=False)
    monkeypatch.setattr(app, "make_server", None)  # a missed check must fail, not serve for ever
    status, _, err = run_cli(capsys, "serve", "--model", K25, "--port", 0, *options)
    assert (status, err.count("\n"), cause in err) == (1, 1, True), err


def test_a_port_in_use_is_refused_before_loading(served, capsys):
    status, _, err = run_cli(capsys, "serve", "--model", K25, "--port", served.port)
    assert (status, err.count("\n"), "Choose another" in err) == (1, 1, True)
