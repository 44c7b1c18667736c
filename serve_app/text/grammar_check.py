"""Whether llguidance can compile a grammar, found out at no risk to this process.

Its compiler recurses without a bound: a chain of a thousand `$ref`s overflows the stack, which
no exception handler survives. Nor can it be interrupted. So a grammar that is long enough to do
either harm is tried in a process of its own, with less stack than an engine will have for it.
"""

import re
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer

from serve_app.executor.errors import UnavailableError
from serve_app.executor.limits import MAX_GRAMMAR_S

_HARMLESS_CHARS = 2048
_TRIAL_STACK_BYTES = 2**21
_MAX_FAULT_CHARS = 400
# A position in, and a listing of, the source that we wrapped around the user's.
_OWN_SOURCE = re.compile(r"^(at )?\d+\(\d+\): |\n +\d+ \| .*", re.DOTALL)


def find_fault(source: str) -> str:
    """Why `source` cannot be compiled; empty if it can."""
    if len(source) <= _HARMLESS_CHARS:
        return _compile(source)
    command = [sys.executable, "-m", __name__, str(MAX_GRAMMAR_S)]
    trial = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    if trial.returncode == -signal.SIGXCPU:
        return f"it takes over {MAX_GRAMMAR_S} s to compile"
    if trial.returncode in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return "it is nested too deeply, counting its references and its optional properties"
    if trial.returncode:
        raise UnavailableError(f"The grammar's check ended with status {trial.returncode}")
    return trial.stdout.decode()


def _compile(source: str) -> str:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(source)
    if not is_error:
        return ""
    fault = _OWN_SOURCE.sub("", messages[0]).strip()
    half = _MAX_FAULT_CHARS // 2  # a long pattern is quoted before the cause is named
    return fault if len(fault) <= _MAX_FAULT_CHARS else f"{fault[:half]} ... {fault[-half:]}"


def _try(source: str) -> str:
    """Building a matcher can take far longer than compiling, so that is timed too.

    Only an engine can judge the result, since it depends on the vocabulary.
    """
    if not (fault := _compile(source)):
        LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()
    return fault


def _run_trial(seconds: int) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_TRIAL_STACK_BYTES)
    fault = ThreadPoolExecutor(1).submit(_try, sys.stdin.buffer.read().decode()).result()
    sys.stdout.buffer.write(fault.encode())


if __name__ == "__main__":
    _run_trial(int(sys.argv[1]))
