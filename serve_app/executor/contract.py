"""The interface that both engines implement."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from msgspec import Struct

from serve_app.executor.capabilities import Capabilities
from serve_app.executor.control import Control
from serve_app.executor.events import Event
from serve_app.executor.request import Request


class Stats(Struct, frozen=True, kw_only=True, array_like=True, gc=False):
    """An engine's load and totals. They travel with every step, and so without their names."""

    running: int = 0  # requests
    queued: int = 0
    pending_tokens: int = 0  # prompt tokens not yet in the KV cache
    # The prompts of requests that have their blocks, but have yet to report `Prefilled`.
    admitted_prompt_tokens: int = 0
    kv_blocks_used: int = 0  # blocks kept only for reuse do not count
    kv_blocks_total: int = 0
    kv_filled_bytes: int = 0  # here they do count
    host_filled_bytes: int = 0  # of the whole host pool, when this engine last wrote to it
    rank_pids: tuple[int, ...] = ()  # each on its own node
    weights_version: str = ""
    weight_bytes: int = 0  # on rank 0
    expert_bytes: int = 0  # those of them that are experts'
    # Totals since the start.
    steps: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    host_cached_tokens: int = 0  # those of them that came from the host tier
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    # These two are as they were when the engine was last idle.
    expert_passes: int = 0  # of a step through one layer of experts
    experts_touched: int = 0  # routed experts that any token chose, summed over those passes
    kv_evicted_bytes: int = 0
    host_evicted_bytes: int = 0
    host_loaded_bytes: int = 0
    host_stored_bytes: int = 0


class Executor(Protocol):
    """One thread pulls. The other methods may be called from any thread, and do not block."""

    @property
    def capabilities(self) -> Capabilities: ...

    def submit(self, request: Request) -> int:
        """Accept a validated request and return its id, or raise `UnavailableError`."""

    def pull(self, timeout_s: float | None = None) -> list[Event]:
        """Wait for the events of one step; empty if none came in time, or after a shutdown.

        When the engine dies, every open request gets `Failed("engine")`.
        """

    def cancel(self, request_id: int) -> None:
        """End a request with `Finished(cancelled=True)`. An id that has ended is ignored."""

    def control(self, command: Control) -> Future[None]:
        """The future raises `UnavailableError` if the engine dies, and `InvalidRequestError` if the
        command is refused, which changes nothing."""

    def stats(self) -> Stats:
        """As of the last step, counting requests submitted since as queued."""

    def health(self) -> None:
        """Raise `UnavailableError`, with the cause, if the engine is dead or hung."""

    def shutdown(self) -> None:
        """End every open request and every process of the engine. Blocks; safe to repeat."""


class RankLauncher(Protocol):
    """How an engine reaches ranks that the cluster has placed, maybe on other nodes."""

    @property
    def hosts(self) -> Sequence[str]:
        """The address of each rank's node. Rank 0 is on the replica's own."""

    @property
    def gpus(self) -> Sequence[str | None]:
        """Each rank's GPU, as `CUDA_VISIBLE_DEVICES` names it on its node."""

    def run(self, host: str, command: Sequence[str]) -> None:
        """Start a process on another node, or raise. It must not outlive the replica."""


Progress = Callable[[str], None]  # told of each stage of start-up, in words for a person
