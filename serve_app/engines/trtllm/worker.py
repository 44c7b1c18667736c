"""The program that hosts TensorRT-LLM for one executor."""

import asyncio
import gc
import logging
import os
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from serve_app import hub
from serve_app.config import ModelConfig, StartupError
from serve_app.engines.child.messages import Device, Launched, Pulse, Ready, Stage
from serve_app.engines.child.tether import die_with_parent
from serve_app.engines.child.uplink import PULSE_S, Uplink, exit_now, explain
from serve_app.engines.trtllm import reaper
from serve_app.engines.trtllm.model import read_model
from serve_app.engines.trtllm.requirements import PREREQUISITES
from serve_app.executor.vocabulary import Vocabulary

if TYPE_CHECKING:
    from serve_app.engines.trtllm.engine import TrtllmEngine
    from serve_app.engines.trtllm.request import Upstream

_RANK_PROGRAM = "mpi4py.futures.server"
_DEVICE = Device("GPU", free_bytes=0)  # asking for its size would cost a CUDA context


class TrtllmWorker:
    """Starts the library, relays the executor's commands to it, and watches its ranks."""

    def __init__(self, address: str) -> None:
        self._uplink = Uplink(address)
        self._scratch = Path(address).parent  # the executor removes it, however this process ends
        self._ranks: list[psutil.Process] = []

    def run(self) -> NoReturn:
        threading.Thread(target=self._pulse, name="beamline-pulse", daemon=True).start()
        try:
            upstream = self._start()
            # Not `asyncio.run`, which would wait for threads that a dead rank has left hanging.
            asyncio.new_event_loop().run_until_complete(self._serve(upstream))
            upstream.llm.shutdown()
        except BaseException as error:
            self._uplink.fail(explain(error, "TensorRT-LLM"))
        exit_now(0)

    def _start(self) -> "Upstream":
        _import_library()
        from serve_app.engines.trtllm.adapters import LoraTurns, TrtllmAdapters
        from serve_app.engines.trtllm.request import Upstream
        from serve_app.engines.trtllm.sampling import SamplingTranslator
        from serve_app.engines.trtllm.scores import LogitsReader
        from serve_app.engines.trtllm.startup import open_llm

        self._uplink.report(Launched((), _DEVICE))
        load = self._uplink.receive_load()
        model = read_model(ModelConfig.model_validate_json(load.config_json))
        folder = hub.model_folder(model.config, weights=True)
        self._uplink.report(Stage("Loading the model into TensorRT-LLM"))
        llm = open_llm(model, folder, self._scratch)
        self._ranks = _find_ranks()
        self._uplink.report(Launched(tuple(rank.pid for rank in self._ranks), _DEVICE))
        end_id = _tokenizer_end_id(model.config, load.vocabulary)
        return Upstream(
            llm,
            model,
            SamplingTranslator(model.vocab_size, end_id),
            TrtllmAdapters(model),
            LoraTurns(model.config.max_adapters),
            LogitsReader(model),
        )

    async def _serve(self, upstream: "Upstream") -> None:
        """Returns when the executor closes the channel."""
        from serve_app.engines.trtllm.engine import TrtllmEngine

        engine = TrtllmEngine(upstream, self._uplink.report)
        self._uplink.report(Ready(await engine.warm_up(), engine.stats()))
        gc.freeze()
        loop = asyncio.get_running_loop()
        duties = [
            loop.run_in_executor(None, self._relay_commands, loop, engine),
            asyncio.create_task(engine.follow_stats()),
            engine.death,
        ]
        await next(asyncio.as_completed(duties))

    def _relay_commands(self, loop: asyncio.AbstractEventLoop, engine: "TrtllmEngine") -> None:
        """Hand commands to the loop: only a request that is made there can be awaited."""
        with suppress(EOFError):
            while True:
                for command in self._uplink.receive_commands(None):
                    loop.call_soon_threadsafe(engine.obey, command)

    def _pulse(self) -> None:
        """Send heartbeats, and report a dead rank, which upstream would wait for without end."""
        while not self._uplink.is_broken:
            self._uplink.report(Pulse([0]))
            dead = next((rank for rank in self._ranks if not _is_alive(rank)), None)
            time.sleep(PULSE_S)  # If upstream ended it over an error, that error is reported now.
            if dead:
                self._uplink.fail(f"one of TensorRT-LLM's ranks has ended (process {dead.pid})")


def _import_library() -> None:
    try:
        import_module("tensorrt_llm")
    except (ImportError, OSError, RuntimeError) as error:  # the last two, for a missing .so file
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise StartupError(
            f"TensorRT-LLM cannot be imported: {type(error).__name__}: {cause}. {PREREQUISITES}"
        ) from error


def _find_ranks() -> list[psutil.Process]:
    """The MPI ranks that upstream has spawned, or this process if it runs the model here."""
    this = psutil.Process()
    family = {child.pid for child in this.children(recursive=True)}
    ranks = {
        process.pid: process
        for process in psutil.process_iter(["cmdline", "ppid"])
        if process.pid in family and _RANK_PROGRAM in (process.info["cmdline"] or ())
    }
    return [rank for rank in ranks.values() if rank.info["ppid"] not in ranks] or [this]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _tokenizer_end_id(config: ModelConfig, vocabulary: Vocabulary) -> int | None:
    token = hub.read_json(hub.tokenizer_folder(config) / "tokenizer_config.json").get("eos_token")
    name = token.get("content") if isinstance(token, dict) else token
    return next((id for id, special in vocabulary.special.items() if special == name), None)


def _set_up_logging() -> None:
    is_debug = os.environ.get("TRTLLM_LOG_LEVEL", "").strip().lower() == "debug"
    os.environ["TLLM_LOG_LEVEL"] = "DEBUG" if is_debug else "INFO"  # upstream's, read at import
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("serve_app")
    logger.addHandler(handler)
    logger.setLevel(os.environ["TLLM_LOG_LEVEL"])
    logger.propagate = False


if __name__ == "__main__":  # each of upstream's ranks imports this module under another name
    die_with_parent()
    reaper.start()
    _set_up_logging()
    TrtllmWorker(sys.argv[1]).run()
