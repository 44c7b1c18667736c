"""Compile many kernels at once. Left alone, Triton compiles each at its first launch, in turn."""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from operator import attrgetter
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.runtime import JITFunction, build


def compile_ahead(rehearse: Callable[[], None], device: torch.device) -> None:
    """Call `rehearse` with its Triton launches turned into compilations, and wait for them all.

    Torch operations still run, on whatever the skipped kernels left in their outputs.
    """
    launch, thread = JITFunction.run, threading.current_thread()
    kernels = set()

    def compile_only(function: JITFunction, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        if threading.current_thread() is not thread:  # the weight loader's launches are real
            return launch(function, *args, warmup=warmup, **kwargs)
        kernel = launch(function, *args, warmup=True, **kwargs)
        kernels.add(kernel)
        # Up to Triton 3.6 a kernel enters the cache only when its result is asked for. Until then
        # each of its launches, thousands in all, works out again what is to be compiled.
        if isinstance(kernel, triton.FutureKernel) and kernel.future.done():
            kernel.result()
        return kernel

    pool = ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(device,))
    with separate_launchers(), pool:
        with triton.AsyncCompileMode(pool), patch.object(JITFunction, "run", compile_only):
            rehearse()
        compiled = {k.result() if isinstance(k, triton.FutureKernel) else k for k in kernels}
        # Its first use builds a kernel's launcher with the C compiler, which is as slow.
        list(pool.map(attrgetter("run"), compiled))


@contextmanager
def separate_launchers() -> Iterator[None]:
    """Let threads load kernels' launchers at once, and each get its own.

    Up to Triton 3.6 every launcher is a C extension of the same name. Python loads such a file for
    the second time by overwriting the module that last had the name, which another thread may not
    have read yet. That thread's kernel would then be launched with the wrong list of arguments.
    """
    load, lock = build._load_module_from_path, threading.Lock()

    def load_and_forget(name: str, path: str) -> ModuleType:
        with lock:
            sys.modules.pop(name, None)
            return load(name, path)

    with patch.object(build, "_load_module_from_path", load_and_forget):
        yield
