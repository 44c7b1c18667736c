"""The server's processes: their memory, their deaths, and that none stays behind."""

import time
from contextlib import suppress

import psutil

MIB = 2**20
MAX_GROWTH_MIB = 64  # of any one process, over the last two thirds of the run
EXIT_S = 60


class Processes:
    """Knows only the server's own descendants. psutil tells a reused id from the original."""

    def __init__(self, server, on_gpu):
        self._server = server
        self._seen = set()
        self._samples = {"host": [], "GPU": []} if on_gpu else {"host": []}

    def living(self):
        found = [psutil.Process(self._server.process.pid), *self._server.descendants()]
        self._seen.update(found)
        return {process.pid: process for process in found}

    def kill(self, pid, replica):
        """Returns all the processes that must end with it."""
        living = self.living()
        family = [living[replica["pid"]], *living[replica["pid"]].children(recursive=True)]
        living[pid].kill()
        return family

    def survivors(self, processes=None):
        """Of these, or of all that were ever seen, after they have had time to end."""
        deadline = time.monotonic() + EXIT_S
        while (left := list(filter(_is_alive, processes or self._seen))) and (
            time.monotonic() < deadline
        ):
            time.sleep(0.2)
        return left

    def sample_memory(self):
        living, host = self.living(), {}
        for process in living.values():
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                # Without mapped files, whose eviction would hide a leak.
                host[process] = memory.rss - memory.shared, _name(process)
        self._samples["host"].append(host)
        if "GPU" in self._samples:
            ours = {living[pid]: size for pid, size in _gpu_bytes().items() if pid in living}
            self._samples["GPU"].append({p: (size, _name(p)) for p, size in ours.items()})

    def judge_memory(self, report):
        for place, samples in self._samples.items():
            first, last = (samples[(len(samples) - 1) // 3], samples[-1]) if samples else ({}, {})
            growths = [(last[p][0] - first[p][0], *last[p]) for p in first.keys() & last.keys()]
            report.require(growths, f"{place} memory could not be measured")
            if growths:
                growth, size, name = max(growths)
                phrase = f"{place} {growth / MIB:+.1f} MiB at most ({name}, {size // MIB} MiB)"
                report.memory.append(phrase)
                report.require(growth <= MAX_GROWTH_MIB * MIB, f"memory grew: {phrase}")


def _gpu_bytes():
    """By process id, since other programs may share the GPU."""
    import pynvml

    sizes = {}
    with suppress(pynvml.NVMLError):  # then there are no samples, which is reported
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            device = pynvml.nvmlDeviceGetHandleByIndex(index)
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(device)
            sizes |= {user.pid: user.usedGpuMemory for user in users if user.usedGpuMemory}
        pynvml.nvmlShutdown()
    return sizes


def _name(process):
    with suppress(psutil.NoSuchProcess):
        words = process.cmdline() or [process.name()]
        return words[words.index("-m") + 1] if "-m" in words else words[0].rpartition("/")[2]
    return "gone"


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
