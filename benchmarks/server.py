"""`transformers serve` on loopback, and OpenAI's client."""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from torchtpu.runtime.platform import platform

CLIENTS = 8
_SECONDS_TO_START = 600


class Server:
    def __init__(self, model, port, log):
        self._model, self._log = model, log
        address = f"http://127.0.0.1:{port}/v1"
        self._client = openai.OpenAI(base_url=address, api_key="none", max_retries=0)

    def programs(self, how="compile|load"):
        return len(re.findall(f"torchtpu: ({how}) ", self._log.read_text()))

    def chat(self, question, tokens):
        """The greedy answer, its number of tokens, and when each part of it came."""
        stream = self._client.chat.completions.create(
            model=self._model,
            messages=[{"role": "user", "content": question}],
            max_tokens=tokens,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        text, times, count = "", [], 0
        for chunk in stream:
            if chunk.choices and (part := chunk.choices[0].delta.content):
                text += part
                times.append(time.perf_counter())
            count = chunk.usage.completion_tokens if chunk.usage else count
        return text, count, times

    def under_load(self, questions, tokens):
        start = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            answers = [*clients.map(self.chat, questions, itertools.repeat(tokens))]
        seconds = time.perf_counter() - start
        gaps = [b - a for *_, times in answers for a, b in itertools.pairwise(times)]
        return {
            "texts": [text for text, *_ in answers],
            "tokens a second": sum(count for _, count, _ in answers) / seconds,
            "longest gap": max(gaps, default=0),
        }


@contextlib.contextmanager
def serving(model, *options, **variables):
    """It starts with an empty cache, unless it is given one."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", model, *options]
    command += ["--continuous-batching", "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryDirectory() as scratch, (log := Path(scratch, "log")).open("w") as file:
        own = {"TORCH_TPU_CACHE_DIR": scratch, "TORCH_TPU_LOGS": "compiles"} | variables
        own["TORCH_TPU_PLATFORM"] = platform()  # With no chip, this is what loads torchtpu.
        process = subprocess.Popen(
            command, env=os.environ | own, stdout=file, stderr=file, start_new_session=True
        )
        try:
            server, deadline = Server(model, port, log), time.monotonic() + _SECONDS_TO_START
            while not _answers(server):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):  # The model has a process of its own.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _answers(server):
    with contextlib.suppress(openai.APIConnectionError):
        return server.chat("Hello", 1)
