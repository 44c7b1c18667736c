"""The step loop."""

import logging
import secrets

import msgspec
import torch
from msgspec.structs import replace

from serve_app.config import ModelConfig
from serve_app.engines.native.distributed.followers import Peers, count_finished_copies, follow
from serve_app.engines.native.distributed.shard import Shard
from serve_app.engines.native.encoder_engine import EncoderEngine, is_encoder, start_encoder
from serve_app.engines.native.host_pool.client import HostCache, SharedPool
from serve_app.engines.native.host_pool.startup import HostCacheStartup
from serve_app.engines.native.pending_loads import IDLE_WAIT_S, PendingLoads
from serve_app.engines.native.runner.geometry import Geometry
from serve_app.engines.native.runner.readback import Readback
from serve_app.engines.native.runner.runner import Runner
from serve_app.engines.native.sampling.grammar_states import GrammarStates
from serve_app.engines.native.sampling.grammars import Grammars
from serve_app.engines.native.scheduler.cache.keys import KeyChain
from serve_app.engines.native.scheduler.cache.manager import KVCacheManager
from serve_app.engines.native.scheduler.drafts import DraftPlanner
from serve_app.engines.native.scheduler.outputs import OutputProcessor
from serve_app.engines.native.scheduler.plan import Plan
from serve_app.engines.native.scheduler.registry import RequestRegistry
from serve_app.engines.native.scheduler.scheduler import Scheduler
from serve_app.engines.native.scheduler.sequences import EngineRequest
from serve_app.engines.native.scheduler.step import Step
from serve_app.engines.native.startup import start_runner
from serve_app.engines.native.weight_updates import carry_out
from serve_app.executor.capabilities import Capabilities, KVGroup
from serve_app.executor.contract import Progress, Stats
from serve_app.executor.control import Control, LoadWeights
from serve_app.executor.events import Event, Finished
from serve_app.executor.limits import MAX_BEAM_WIDTH
from serve_app.executor.request import Request
from serve_app.executor.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class Engine:
    """One rank of the native engine, for one thread. Rank 0 steps; the other ranks `follow`."""

    def __init__(
        self,
        config: ModelConfig,
        vocabulary: Vocabulary,
        runner: Runner,
        num_blocks: int,
        peers: Peers | None,
        host: HostCache | None = None,
    ) -> None:
        self.capabilities = _capabilities(config, runner, num_blocks, host)
        self.weights_version = ""  # KV computed under one version is never reused under another
        self._own_salt = None if config.block_reuse else secrets.token_hex(16)
        self._config = config
        self._runner = runner
        self._peers = peers
        self._scheduler = _scheduler(config, runner, num_blocks, host)
        self._grammars = Grammars(vocabulary, self.capabilities.vocab_size)
        self._grammar_states = GrammarStates(self._grammars, self._scheduler.rest)
        self._requests = RequestRegistry(self._scheduler)
        self._outputs = OutputProcessor(
            self._scheduler, self._requests, self._grammar_states.why_no_token
        )
        self._pending = PendingLoads(
            self._scheduler,
            self._requests,
            self._grammar_states,
            runner.adapters,
            runner.image_encoder,
        )
        self._in_flight: tuple[Step, Readback] | None = None

    @property
    def idle(self) -> bool:
        requests = self._requests
        return not (requests or requests.has_events or self._in_flight or self._scheduler.has_work)

    def warm_up(self) -> None:
        """Do now what would otherwise pause every stream when the first grammar comes."""
        self._grammars.index_vocabulary()

    def add(self, request_id: int, request: Request) -> None:
        # With reuse off a request is salted with itself, and its choices still share its prompt.
        salt = self._own_salt
        keyed = replace(request, cache_salt=f"{salt} {request_id}") if salt else request
        keys = KeyChain(keyed, self.capabilities.kv_block_tokens, self.weights_version)
        self._pending.add(EngineRequest(request_id, request, self.capabilities.vocab_size, keys))

    def cancel(self, request_id: int) -> None:
        self._requests.end(Finished(request_id, cancelled=True))

    @torch.inference_mode()
    def step(self) -> list[Event]:
        """Launch a step, and return the events of the one before it."""
        self._pending.pass_on()
        if not self._scheduler.has_work:
            self._collect()
            return self._requests.take_events()

        step = self._scheduler.plan(self._pending.can_install)
        plan = step.plan
        if self._peers:
            self._peers.broadcast(msgspec.msgpack.encode(plan))
        prompts = self._runner.compute(plan)

        # The device now has this step's layers to run, which hides all the host's work from here
        # to the next launch. A grammar's mask needs the token that the last step chose.
        self._collect()
        masks = self._grammar_states.masks(step)
        if self._peers and masks is not None:
            self._peers.broadcast(masks.tobytes())

        logits = self._runner.sample(plan, masks)
        self._in_flight = step, self._runner.read(plan, logits, prompts)
        if not self._runner.geometry.accelerated:
            self._collect()
        if plan.cache.is_copying:
            timeout_s = 0 if plan.rows.slots or self._requests.has_events else IDLE_WAIT_S
            self._scheduler.finish_copies(
                count_finished_copies(self._runner, self._peers, timeout_s)
            )
        return self._requests.take_events()

    @torch.inference_mode()
    def control(self, command: Control) -> str | None:
        """Have every rank carry out a command before the next step. Returns any refusal."""
        if self._peers:
            self._peers.broadcast(msgspec.msgpack.encode(Plan(control=command)))
        return self._carry_out(command)

    def _carry_out(self, command: Control) -> str | None:
        refusal = carry_out(command, self._runner.forward.model.weights, self._config, self._peers)
        if refusal is None and isinstance(command, LoadWeights):
            self.weights_version = command.weights.version
        return refusal

    def _collect(self) -> None:
        if self._in_flight:
            (step, readback), self._in_flight = self._in_flight, None
            self._outputs.record(step, readback.wait())
            self._grammar_states.follow(step)

    def stats(self) -> Stats:
        scheduler, outputs = self._scheduler, self._outputs
        running = {group.request for group in scheduler.running}
        pool, host = scheduler.kv_cache.pool, scheduler.kv_cache.host
        page_bytes = self.capabilities.kv_bytes // pool.size  # on all ranks
        stats = Stats(
            running=len(running),
            queued=len(self._requests) - len(running),
            pending_tokens=scheduler.pending_tokens,
            admitted_prompt_tokens=sum(len(r.prompt) for r in running if not r.prefill_reported),
            kv_blocks_used=scheduler.kv_cache.blocks_used,
            kv_blocks_total=self.capabilities.kv_blocks,
            kv_filled_bytes=pool.filled_pages * page_bytes,
            kv_evicted_bytes=pool.evicted_pages * page_bytes,
            steps=scheduler.num_steps,
            preemptions=scheduler.num_preemptions,
            prompt_tokens=outputs.prompt_tokens,
            cached_tokens=outputs.cached_tokens,
            generated_tokens=outputs.generated_tokens,
            drafted_tokens=outputs.drafted_tokens,
            accepted_tokens=outputs.accepted_tokens,
        )
        if weights := self._runner.forward.model.weights:
            # The step that reports the last request's end launches one more, with no rows.
            is_computing = self._in_flight is not None and bool(self._in_flight[0].plan.rows.slots)
            stats = weights.usage.add_to(stats, idle=not (running or is_computing))
        if host is None:
            return stats
        return replace(
            stats,
            host_cached_tokens=outputs.host_cached_tokens,
            host_filled_bytes=host.used_pages * page_bytes,
            host_evicted_bytes=host.evicted_pages * page_bytes,
            host_loaded_bytes=host.loaded_pages * page_bytes,
            host_stored_bytes=host.stored_pages * page_bytes,
        )

    @torch.inference_mode()
    def follow(self) -> None:
        assert self._peers is not None
        follow(self._runner, self._peers, self._carry_out)

    def close(self) -> None:
        if self._peers:
            self._peers.broadcast(msgspec.msgpack.encode(None))


def start_engine(
    config: ModelConfig,
    vocabulary: Vocabulary,
    shard: Shard,
    device: torch.device,
    progress: Progress,
    peers: Peers | None,
    shared_pool: SharedPool | None = None,
) -> Engine | EncoderEngine:
    if is_encoder(config):
        return start_encoder(config, device, progress)
    geometry = Geometry.choose(config, accelerated=device.type == "cuda")
    starting = (
        HostCacheStartup(config, shard, device, shared_pool) if config.host_cache_gib else None
    )
    runner, num_blocks = start_runner(config, geometry, vocabulary, shard, device, progress)
    host = starting.finish(runner, progress) if starting else None
    return Engine(config, vocabulary, runner, num_blocks, peers, host)


def _scheduler(
    config: ModelConfig, runner: Runner, num_blocks: int, host: HostCache | None
) -> Scheduler:
    geometry, layout = runner.geometry, runner.cache.layout
    kv_cache = KVCacheManager(
        layout, num_blocks, runner.cache.num_slots, host.host_index if host else None
    )
    drafts = None
    if geometry.drafts:
        drafts = DraftPlanner(geometry.drafts, geometry.max_step_tokens, layout.drafter_has_state)
    return Scheduler(kv_cache, geometry.max_step_tokens, config.max_adapters, drafts)


def _capabilities(
    config: ModelConfig, runner: Runner, num_blocks: int, host: HostCache | None
) -> Capabilities:
    spec, cache = runner.spec, runner.cache
    capabilities = Capabilities(
        engine="native",
        features=spec.features,
        vocab_size=spec.vocab_size,
        max_seq_len=spec.max_seq_len,
        max_batch_size=cache.num_slots,
        max_beam_width=min(MAX_BEAM_WIDTH, cache.num_slots),
        kv_block_tokens=cache.layout.block_tokens,
        kv_blocks=num_blocks,
        kv_groups=tuple(KVGroup(g.window, len(g.tables)) for g in cache.layout.groups),
        kv_bytes=num_blocks * cache.layout.block_bytes * config.tensor_parallel_size,
        host_cache_bytes=host.num_bytes if host else 0,
        host_pool=host.address if host else "",
        pooled_width=runner.pooled_width,
    )
    max_seq_len = capabilities.room_for(0)
    if max_seq_len < spec.max_seq_len:
        logger.warning(
            "The KV cache holds %d tokens, so sequences are limited to that instead of %d.",
            max_seq_len,
            spec.max_seq_len,
        )
    return replace(capabilities, max_seq_len=max_seq_len)
