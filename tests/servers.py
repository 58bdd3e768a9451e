"""Our server and a stand-in for vLLM, each on a thread and on loopback, and the requests that tests send them."""

import base64
import io
import json
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import torch
import transformers
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client.parser import text_string_to_metric_families

from moonvit3d.serve import app
from moonvit3d.serve.settings import ServerSettings


def data_url(content):
    content = content.read_bytes() if isinstance(content, Path) else content
    return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"


def user(*parts):
    """Strings are texts, paths and bytes are media, and dicts are parts already."""

    def write(part):
        if isinstance(part, str | dict):
            return {"type": "text", "text": part} if isinstance(part, str) else part
        kind = "image_url" if getattr(part, "suffix", None) in (".jpg", ".png") else "video_url"
        return {"type": kind, kind: {"url": data_url(part)}}

    return {"role": "user", "content": list(map(write, parts))}


def link(url):
    return {"type": "video_url", "video_url": {"url": url}}


def wait_until(condition):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.01)


@dataclass
class Served:
    port: int
    client: openai.OpenAI
    http: httpx.Client

    def embed(self, *parts, **fields):
        return self.client.embeddings.create(model="any", input=[], extra_body={"messages": [user(*parts)], **fields})

    def chat(self, *messages, **fields):
        return self.client.chat.completions.create(messages=messages, **{"model": "any", "max_tokens": 8} | fields)

    def answer(self, *messages, **fields):
        return self.chat(*messages, **fields).choices[0].message.content

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"moonvit3d_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    @contextmanager
    def impatient(self, route, body):
        """A client that sends a request, and hangs up when the block ends."""
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            data = json.dumps(body)
            head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
            connection.sendall(f"POST {route} HTTP/1.1\r\n{head}\r\n\r\n{data}".encode())
            yield


@contextmanager
def connected(port, api_key=None):
    url = f"http://127.0.0.1:{port}"
    own = openai.DefaultHttpxClient(trust_env=False)
    with (
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
        openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "-", max_retries=0, timeout=60, http_client=own) as api,
    ):
        yield Served(port, api, http)


@contextmanager
def on_a_thread(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join(60)
    assert not thread.is_alive()


@contextmanager
def serving(model, limits=None, **options):
    settings = ServerSettings(**{f"limit_{name}": value for name, value in (limits or {}).items()}, **options)
    with on_a_thread(app.make_server(model, "tiny", settings)) as port, connected(port, settings.api_key) as served:
        yield served


@contextmanager
def held(module):
    """The module waits before each call until the block ends. Yields an event that is set at the first."""
    entered, released = threading.Event(), threading.Event()

    def wait(*_):
        entered.set()
        assert released.wait(60)

    with module.register_forward_pre_hook(wait):
        try:
            yield entered
        finally:
            released.set()


def read_embeds(part):
    """As strictly as vLLM reads them, and without a tensor's unused storage."""
    assert part.keys() == {"type", "data"}
    tensor = torch.load(io.BytesIO(base64.b64decode(part["data"], validate=True)), weights_only=True)
    assert tensor.ndim == 2 and tensor.is_floating_point() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return tensor


class StandInEngine:
    """Keeps what it is sent. With a language model's folder, it builds the prompt as vLLM does and answers greedily."""

    def __init__(self, folder=None, context_length=8192):
        self.bodies, self.headers, self.prompts, self.reply = [], [], [], lambda: JSONResponse({})
        self.app = FastAPI()
        self.app.get("/v1/models")(lambda: {"data": [{"id": "big", "max_model_len": context_length}]})
        self.app.post("/v1/chat/completions")(self._chat)
        self._model = folder and transformers.AutoModelForCausalLM.from_pretrained(folder)
        self._tokenizer = folder and transformers.AutoTokenizer.from_pretrained(folder)

    @contextmanager
    def running(self):
        with on_a_thread(uvicorn.Server(uvicorn.Config(self.app, log_level="error", ws="none"))) as port:
            yield f"http://127.0.0.1:{port}"

    def stream(self, events):
        self.reply = lambda: StreamingResponse(events(), media_type="text/event-stream")

    async def _chat(self, request: Request):
        self.bodies.append(body := await request.json())
        self.headers.append(request.headers)
        if not self._model:
            return self.reply()
        self.prompts.append(prompt := self._embed(body["messages"]))
        (stop,) = self._model.generation_config.eos_token_id
        ids = self._model.generate(inputs_embeds=prompt, max_new_tokens=body["max_tokens"], pad_token_id=stop)
        text = self._tokenizer.decode(ids[0], skip_special_tokens=True).strip()
        return {"choices": [{"index": 0, "message": {"role": "assistant", "content": text}}]}

    @torch.no_grad()
    def _embed(self, messages):
        tensors, table = [], self._model.get_input_embeddings()

        def as_text(part):
            if part["type"] == "prompt_embeds":
                tensors.append(read_embeds(part))
            return {"type": "text", "text": "<prompt_embeds>" if part["type"] == "prompt_embeds" else part["text"]}

        written = [
            each | {"content": list(map(as_text, each["content"]))} if isinstance(each["content"], list) else each
            for each in messages
        ]
        text = self._tokenizer.apply_chat_template(written, add_generation_prompt=True, tokenize=False)
        chunks = self._tokenizer(text.split("<prompt_embeds>"), add_special_tokens=False)["input_ids"]
        first, *texts = (table(torch.tensor(ids, dtype=torch.int64)) for ids in chunks)
        return torch.cat([first, *(each for pair in zip(tensors, texts, strict=True) for each in pair)])[None]
