"""Bring up one rank: weights, kernels, the KV cache and graphs."""

from collections.abc import Hashable
from dataclasses import replace

import torch

from serve_app.config import ModelConfig, StartupError
from serve_app.engines.native.adapters.store import AdapterStore
from serve_app.engines.native.distributed.shard import Shard
from serve_app.engines.native.kernels.gemm.fp8 import FP8
from serve_app.engines.native.models.loading import load_model
from serve_app.engines.native.models.model import Model
from serve_app.engines.native.runner.forward import Forward
from serve_app.engines.native.runner.geometry import Geometry
from serve_app.engines.native.runner.graphs import Graphs, Work
from serve_app.engines.native.runner.images import ImageInputs
from serve_app.engines.native.runner.memory import CacheSize, size_cache
from serve_app.engines.native.runner.runner import Runner
from serve_app.engines.native.sampling.sampler import Sampler
from serve_app.engines.native.speculation.drafters import DraftForward, LookupDrafter, ModelDrafter
from serve_app.engines.native.state.cache_layout import CacheLayout, lay_out
from serve_app.engines.native.state.kv_cache import KVCache
from serve_app.engines.native.state.slots import Slots
from serve_app.engines.native.vision.encoder import ImageEncoder
from serve_app.executor.contract import Progress
from serve_app.executor.vocabulary import Vocabulary
from serve_app.text.media.vision import read_vision


def start_runner(
    config: ModelConfig,
    geometry: Geometry,
    vocabulary: Vocabulary,
    shard: Shard,
    device: torch.device,
    progress: Progress,
) -> tuple[Runner, int]:
    """The runner, and how many KV blocks it has."""
    if device.type == "cuda":
        _check_gpu(config, torch.cuda.get_device_capability(device))
    progress("Loading weights")
    vision = read_vision(config)
    encoder = ImageEncoder(vision) if vision and shard.rank == 0 else None
    if vision and vision.bidirectional:
        geometry = replace(geometry, overrun=vision.gemma_tokens)
    # The weights go on being read while the kernels compile.
    model = load_model(config, shard, device, encoder.load_tower if encoder else None)
    adapters = AdapterStore(model, config, device) if config.has_adapters else None
    models = [model]
    if config.speculation == "draft":
        models.append(_load_draft_model(config, model, device))
    layout = lay_out(
        model.spec.caches,
        geometry.block_tokens,
        kv_itemsize=_kv_dtype(config, model).itemsize,
        model_itemsize=model.spec.dtype.itemsize,
        draft_caches=[cache for draft in models[1:] for cache in draft.spec.caches],
    )
    slots = Slots(
        config.max_batch_size,
        model.spec.max_seq_len,
        layout.block_tokens,
        device,
        len(layout.tables),
    )
    # Until the steps have shown what memory they leave, they are rehearsed on a cache of one block.
    graphs, caches = Graphs(), _allocate_caches(config, models, layout, device, CacheSize(1, 1), 0)
    images = ImageInputs(vision, encoder, model.spec, slots, shard) if vision else None
    forwards = [Forward(model, caches[0], slots, geometry, graphs, images)]
    vocab_size, num_drafts = model.spec.vocab_size, config.speculative_tokens
    drafter: LookupDrafter | ModelDrafter | None = None
    if config.speculation == "ngram":
        drafter = LookupDrafter(slots, num_drafts, vocab_size)
    elif config.speculation == "draft":
        forwards.append(DraftForward(models[1], caches[1], slots, geometry, graphs))
        drafter = ModelDrafter(forwards[1], slots, num_drafts, vocab_size)
    sampler = Sampler(slots, vocabulary, vocab_size)
    runner = Runner(geometry, slots, graphs, forwards[0], sampler, adapters, drafter)

    graphed: dict[Hashable, Work] = {}
    eager: dict[Hashable, Work] = {}
    rehearsed: dict[Hashable, Work] = {}
    for forward in forwards:
        for has_lora in {False, adapters is not None and forward is runner.forward}:
            graphed |= forward.works(geometry.graph_shapes(has_lora))
            eager |= forward.works(geometry.eager_shapes(has_lora))
            rehearsed |= forward.works(geometry.rehearsal_shapes(has_lora))
    graphed |= runner.sampling_works()
    rehearsed |= runner.sampling_works()

    def rehearse() -> None:
        for work in rehearsed.values():
            work()
        runner.rehearse_scoring()
        if drafter:
            drafter.rehearse()

    if device.type == "cuda":
        from serve_app.engines.native.kernels.compiler_triton import compile_ahead

        progress("Compiling kernels")
        compile_ahead(rehearse, device)
    for forward in forwards:
        forward.model.wait_for_weights()

    size = size_cache(
        config,
        layout,
        slots,
        shard,
        num_scratch=geometry.num_scratch_lines,
        logits_bytes=geometry.max_rows * vocab_size * torch.float32.itemsize,
        largest_steps=list(eager.values()),
        set_aside=encoder.working_bytes if encoder else 0,
    )
    caches = _allocate_caches(config, models, layout, device, size, geometry.num_scratch_lines)
    for forward, cache in zip(forwards, caches, strict=True):
        forward.cache = cache
    if device.type == "cuda" and all(each.spec.capturable for each in models):
        progress("Capturing CUDA graphs")
        graphs.capture(graphed)
        torch.cuda.synchronize()
    return runner, size.num_blocks


def _kv_dtype(config: ModelConfig, model: Model) -> torch.dtype:
    return FP8 if config.kv_cache_dtype == "fp8" else model.spec.dtype


def _allocate_caches(
    config: ModelConfig,
    models: list[Model],
    layout: CacheLayout,
    device: torch.device,
    size: CacheSize,
    num_scratch: int,
) -> list[KVCache]:
    """The model's cache, and a draft model's view of the same memory."""
    model, *drafts = models
    cache = KVCache(
        layout,
        size.num_blocks,
        kv_dtype=_kv_dtype(config, model),
        model_dtype=model.spec.dtype,
        device=device,
        num_slots=size.num_slots,
        num_scratch=num_scratch,
    )
    first = len(model.spec.caches)
    views = [cache.for_draft_model(first, _kv_dtype(config, d), d.spec.dtype) for d in drafts]
    return [cache, *views]


def _check_gpu(config: ModelConfig, capability: tuple[int, int]) -> None:
    """Triton would fail later, in words about its own types and instructions."""
    has = f"and this one has {capability[0]}.{capability[1]}"
    if capability < (8, 0):
        raise StartupError(
            f"The native engine needs a GPU of compute capability 8.0 or more, {has}. "
            'To run on the CPU, set CUDA_VISIBLE_DEVICES="".'
        )
    if config.kv_cache_dtype == "fp8" and capability < (8, 9):
        raise StartupError(
            f"kv_cache_dtype fp8 needs a GPU of compute capability 8.9 or more, {has}."
        )


def _load_draft_model(config: ModelConfig, target: Model, device: torch.device) -> Model:
    """Every rank holds all of it: it is small, and its heads need not divide among the ranks."""
    assert config.draft_model is not None
    draft_config = ModelConfig(
        model=config.draft_model,
        dtype=config.dtype,
        random_weights=config.random_weights,
        max_seq_len=target.spec.max_seq_len,
    )
    try:
        draft = load_model(draft_config, Shard(), device)
    except StartupError as error:
        raise StartupError(f"draft_model: {error}") from error
    sizes = draft.spec.vocab_size, target.spec.vocab_size
    if min(sizes) < 0.99 * max(sizes):  # models of one family differ only by their padding
        raise StartupError(
            f"draft_model must share the model's tokenizer, but its vocabulary has {sizes[0]} "
            f"tokens and the model's has {sizes[1]}"
        )
    return draft
