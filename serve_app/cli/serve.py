"""`beamline serve`: its flags, and the configuration that they describe."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from serve_app.cli.vllm.command import given_flags
from serve_app.config import (
    ADMIN_KEY_VARIABLE,
    API_KEY_VARIABLE,
    DEFAULT_MODEL,
    AppConfig,
    ModelConfig,
    StartupError,
)


def _flag(key: str, panel: str, text: str, *names: str, **options: Any) -> Any:
    """A flag that is None unless given, so that it can override a file."""
    field = (AppConfig.model_fields | ModelConfig.model_fields).get(key)
    default = field.default if field else None
    shown = str(default) if default and not isinstance(default, bool) else False
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=shown, **options)


# fmt: off
def serve(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(
        help="A Hugging Face id or a folder.", show_default=DEFAULT_MODEL)] = None,

    config: Annotated[Path | None, _flag(
        "config", "Application", "A YAML or JSON file. Flags override it.", metavar="FILE")] = None,
    host: Annotated[str | None, _flag("host", "Application", "Where to listen.")] = None,
    port: Annotated[int | None, _flag("port", "Application", "The HTTP port.")] = None,
    address: Annotated[str | None, _flag(
        "address", "Application", "Join this Ray cluster; else a private Ray starts.")] = None,
    app_name: Annotated[str | None, _flag(
        "app_name", "Application", "The Serve application's name.")] = None,
    route_prefix: Annotated[str | None, _flag(
        "route_prefix", "Application", "The path that all routes are under.")] = None,
    api_key: Annotated[str | None, _flag(
        "api_key", "Application", "The bearer token that clients must send.",
        envvar=API_KEY_VARIABLE)] = None,
    admin_key: Annotated[str | None, _flag(
        "admin_key", "Application", "The bearer token for /admin/weights, which it turns on.",
        envvar=ADMIN_KEY_VARIABLE)] = None,
    ingress_replicas: Annotated[int | None, _flag(
        "ingress_replicas", "Application", "Processes that serve HTTP.")] = None,
    data_dir: Annotated[str | None, _flag(
        "data_dir", "Application", "Where to keep batches; turns on /v1/files and /v1/batches.",
        metavar="DIR")] = None,
    cors_origins: Annotated[list[str] | None, _flag(
        "cors_origins", "Application", "An origin whose pages may call the server; repeats.",
        "--cors-origin", metavar="URL")] = None,
    otlp_traces_endpoint: Annotated[str | None, _flag(
        "otlp_traces_endpoint", "Application", "Send OpenTelemetry traces to this receiver.",
        metavar="URL")] = None,

    engine: Annotated[str | None, _flag(
        "engine", "Model", "auto, native or trtllm (for a TensorRT engine folder).")] = None,
    model_impl: Annotated[str | None, _flag(
        "model_impl", "Model", "auto, native or transformers: whose modelling code runs.")] = None,
    served_model_name: Annotated[str | None, _flag(
        "served_model_name", "Model", "The name that requests use, if not MODEL.")] = None,
    model_aliases: Annotated[list[str] | None, _flag(
        "model_aliases", "Model", "Another name for it, or * for any unknown name; repeats.",
        "--model-alias", metavar="NAME")] = None,
    revision: Annotated[str | None, _flag("revision", "Model", "A branch, tag or commit.")] = None,
    tokenizer: Annotated[str | None, _flag(
        "tokenizer", "Model", "An id or folder, if the model has no tokenizer.")] = None,
    chat_template: Annotated[str | None, _flag(
        "chat_template", "Model", "A Jinja template or its file, in place of the model's.")] = None,
    max_images: Annotated[int | None, _flag(
        "max_images", "Model", "In one request. With 0, a vision tower is not loaded.")] = None,
    allowed_media_domains: Annotated[list[str] | None, _flag(
        "allowed_media_domains", "Model", "A host that images may be fetched from; repeats.",
        metavar="HOST")] = None,
    dtype: Annotated[str | None, _flag(
        "dtype", "Model", "auto, float32, bfloat16 or float16.")] = None,
    quantization: Annotated[str | None, _flag(
        "quantization", "Model", "fp8: quantize the weights as they load.")] = None,
    random_weights: Annotated[bool | None, _flag(
        "random_weights", "Model", "Make the weights up, for benchmarks.")] = None,

    adapter: Annotated[list[str] | None, _flag(
        "adapter", "Adapters", "A PEFT adapter to serve; repeats.", metavar="NAME=PATH")] = None,
    adapter_dir: Annotated[str | None, _flag(
        "adapter_dir", "Adapters", "Serve each subfolder, also later ones.", metavar="DIR")] = None,
    max_adapters: Annotated[int | None, _flag(
        "max_adapters", "Adapters", "How many a replica keeps on its device.")] = None,
    max_lora_rank: Annotated[int | None, _flag(
        "max_lora_rank", "Adapters", "The highest rank that is accepted.")] = None,

    max_batch_size: Annotated[int | None, _flag(
        "max_batch_size", "Capacity", "Sequences that a replica runs, counting beams and choices.",
        "--max-batch-size", "--max-num-seqs")] = None,
    max_seq_len: Annotated[int | None, _flag(
        "max_seq_len", "Capacity", "Tokens of prompt and answer together, if not the model's most.",
        "--max-seq-len", "--max-model-len")] = None,
    max_step_tokens: Annotated[int | None, _flag(
        "max_step_tokens", "Capacity", "Tokens in a step: fewer give smoother streams.")] = None,
    max_queued: Annotated[int | None, _flag(
        "max_queued", "Capacity", "Requests that may wait; more get 429.")] = None,
    gpu_memory_utilization: Annotated[float | None, _flag(
        "gpu_memory_utilization", "Capacity", "The share of a GPU's memory to use.")] = None,
    kv_cache_tokens: Annotated[int | None, _flag(
        "kv_cache_tokens", "Capacity", "The KV cache's size, if not all the free memory.")] = None,
    kv_cache_dtype: Annotated[str | None, _flag(
        "kv_cache_dtype", "Capacity", "auto, or fp8 for twice the tokens.")] = None,
    host_cache_gib: Annotated[float | None, _flag(
        "host_cache_gib", "Capacity", "Host memory for KV that the GPU has evicted.")] = None,
    block_reuse: Annotated[bool | None, _flag(
        "block_reuse", "Capacity", "Reuse the KV of common prefixes. On by default.")] = None,
    beam_width: Annotated[int | None, _flag(
        "beam_width", "Capacity", "trtllm: serve beam search of this width alone.")] = None,
    scheduler_policy: Annotated[str | None, _flag(
        "scheduler_policy", "Capacity", "trtllm: guaranteed_no_evict or max_utilization.")] = None,

    speculation: Annotated[str | None, _flag(
        "speculation", "Speculation", "ngram, or draft with --draft-model.")] = None,
    draft_model: Annotated[str | None, _flag(
        "draft_model", "Speculation", "A small model with the same vocabulary.")] = None,
    speculative_tokens: Annotated[int | None, _flag(
        "speculative_tokens", "Speculation", "Tokens proposed for each step.")] = None,

    replicas: Annotated[str | None, _flag(
        "replicas", "Scale", "A number, or a range to autoscale in.", metavar="N|MIN:MAX")] = None,
    tensor_parallel_size: Annotated[int | None, _flag(
        "tensor_parallel_size", "Scale", "Ranks in each replica.")] = None,
    pipeline_parallel_size: Annotated[int | None, _flag(
        "pipeline_parallel_size", "Scale", "trtllm: stages, each with that many ranks.")] = None,
    gpus_per_rank: Annotated[float | None, _flag(
        "gpus_per_rank", "Scale", "1, a fraction, or 0 for the CPU. 1 if there are GPUs.")] = None,
    accelerator_type: Annotated[str | None, _flag(
        "accelerator_type", "Scale", "Only GPUs of this type, such as H100.")] = None,
    drain_timeout_s: Annotated[float | None, _flag(
        "drain_timeout_s", "Scale", "How long a stopping replica goes on running.")] = None,
) -> None:
    """Serve a model over HTTP. The flags of `vllm serve` work too: see docs/vllm.md."""
    from serve_app.app.server import run
    from serve_app.cli.banner import announce

    with reporting_errors():
        run(read_settings(context), _say, announce)
# fmt: on


def read_settings(context: typer.Context) -> AppConfig:
    """The configuration that the flags of `serve` describe."""
    from serve_app.cli.config_file import load_config

    flags = given_flags(context)
    if adapters := context.params["adapter"]:
        flags.model["adapters"] = flags.model.get("adapters", {}) | _read_adapters(adapters)
    file = context.params["config"]
    settings, notes = load_config(file and Path(file), *flags)
    for note in notes:
        _say(f"Note: {note}")
    return settings


@contextmanager
def reporting_errors() -> Iterator[None]:
    """End the command with one line for a `StartupError`, and at once for Ctrl-C."""
    try:
        yield
    except StartupError as error:
        typer.secho(f"Error: {error}", fg="red", err=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        sys.stderr.flush()
        os._exit(130)  # an ordinary exit would wait for the hub's download threads


def _read_adapters(flags: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for flag in flags:
        name, _, path = flag.partition("=")
        if not name or not path:
            raise StartupError(f"--adapter takes NAME=PATH, not {flag!r}")
        if adapters.setdefault(name, path) != path:
            raise StartupError(f"Two adapters are named {name!r}")
    return adapters


def _say(stage: str) -> None:
    typer.echo(stage, err=True)
