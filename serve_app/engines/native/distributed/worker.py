"""The program that each rank of the native engine runs."""

import gc
import os
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING, NoReturn

import msgspec

from serve_app.collector import settle_collector
from serve_app.config import ModelConfig
from serve_app.engines.child.messages import Fault, Launched, LoadModel, Pulse, Ready, Report, Stage
from serve_app.engines.child.tether import die_with_parent
from serve_app.engines.child.uplink import PULSE_S, Uplink, exit_now, explain
from serve_app.engines.native.distributed.mpiexec import own_rank
from serve_app.engines.native.distributed.placement import Seat
from serve_app.engines.native.distributed.step_loop import run_steps

if TYPE_CHECKING:
    from serve_app.engines.native.distributed.peers import MpiPeers
    from serve_app.engines.native.encoder_engine import EncoderEngine
    from serve_app.engines.native.engine import Engine

_LINGER_S = 5.0  # before a failed rank exits: several pulses, so that its last one is passed on


class Rank:
    """One rank's life. Only rank 0 has an uplink to the executor, and it reports for the others."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._uplink: Uplink | None = None
        self._peers: MpiPeers | None = None

    def run(self) -> NoReturn:
        try:
            self._connect()
            engine = self._start_engine()
            if self._uplink:
                self._report(Ready(engine.capabilities, engine.stats()))
                engine.warm_up()  # while the news of our start travels
                run_steps(engine, self._uplink)
                engine.close()
            else:
                engine.follow()
            if self._peers:
                self._peers.close()
        except BaseException as error:
            self._fail(explain(error, f"rank {self._seat.rank}"))
        exit_now(0)

    def _connect(self) -> None:
        if self._seat.rank == 0:
            self._uplink = Uplink(self._seat.executor_address)
        if self._seat.size > 1:
            from serve_app.engines.native.distributed.peers import MpiPeers

            self._peers = MpiPeers(self._seat.size)
        threading.Thread(target=self._pulse, name="beamline-pulse", daemon=True).start()

    def _start_engine(self) -> "Engine | EncoderEngine":
        # Start-up makes millions of objects that live on; searching them for cycles is time lost.
        gc.disable()
        from serve_app.engines.native.distributed.agreement import kind_of, require_like_devices
        from serve_app.engines.native.distributed.devices import (
            describe,
            join_tensor_group,
            take_device,
        )
        from serve_app.engines.native.distributed.shard import Shard
        from serve_app.engines.native.engine import start_engine
        from serve_app.engines.native.host_pool.client import SharedPool

        gc.freeze()
        gc.enable()
        device = take_device(self._seat)
        pids = [os.getpid()]
        if self._peers:
            require_like_devices(kind_of(device), self._peers.gather)
            join_tensor_group(self._seat, device, self._peers)
            pids = self._peers.gather(os.getpid())
        self._report(Launched(tuple(pids), describe(device)))

        load = self._receive_load()
        engine = start_engine(
            ModelConfig.model_validate_json(load.config_json),
            load.vocabulary,
            Shard(self._seat.rank, self._seat.size),
            device,
            lambda description: self._report(Stage(description)),
            self._peers,
            SharedPool(address, self._seat.folder) if (address := self._seat.host_pool) else None,
        )
        engine.weights_version = load.weights_version
        gc.collect()
        settle_collector()
        return engine

    def _receive_load(self) -> LoadModel:
        if self._uplink is None:
            assert self._peers
            return msgspec.msgpack.decode(self._peers.receive(), type=LoadModel)
        load = self._uplink.receive_load()
        if self._peers:
            self._peers.broadcast(msgspec.msgpack.encode(load))
        return load

    def _report(self, report: Report) -> None:
        if self._uplink:
            self._uplink.report(report)

    def _pulse(self) -> None:
        while not (self._uplink and self._uplink.is_broken):
            if self._uplink:
                pulses = self._peers.collect_pulses() if self._peers else []
                for fault in filter(None, (fault for _, fault in pulses)):
                    self._report(Fault(fault))
                self._report(Pulse([0, *(rank for rank, _ in pulses)]))
            elif self._peers:
                self._peers.send_pulse()
            time.sleep(PULSE_S)
        time.sleep(_LINGER_S)  # the executor has gone; the main thread may yet end in good order
        exit_now(1)

    def _fail(self, message: str) -> NoReturn:
        if self._uplink:
            self._uplink.fail(message)
        if self._peers:
            self._peers.send_pulse(message)
        time.sleep(_LINGER_S)  # mpiexec would end rank 0 before it has passed the message on
        exit_now(1)


def main() -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # how mpiexec ends us, and no fault of our own
    seats = msgspec.json.decode(sys.argv[1], type=list[Seat])
    seat = seats[own_rank() if len(seats) > 1 else 0]
    os.environ.update(seat.defaults | dict(os.environ) | seat.environment)
    Rank(seat).run()


if __name__ == "__main__":
    main()
