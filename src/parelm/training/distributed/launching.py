"""Forms a group of processes: the one that torchrun started, or a local one led by this process."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import distributed as dist

from parelm.core.devices import choose_device, named_device
from parelm.core.errors import RunError, UserError, relayed
from parelm.core.group import ALONE, Group
from parelm.training.distributed.base import ParallelConfig

# The others wait while the first tokenizes or reports. A process that dies is noticed by its closed sockets.
_PATIENCE = timedelta(days=7)
_SECONDS_TO_MEET = 1800
_RESUME = "Run the same command again to resume from the last checkpoint."
_READY = b"ready\n"


def device_for(name: str, config: ParallelConfig, processes: int, local_rank: int = 0) -> torch.device:
    """Several processes could not agree to fall back on the CPU, so each tests its own GPU later, and may fail."""
    if processes == 1:
        return choose_device(name)
    device = named_device(name)
    if device.type == "mps" or (config.kind == "hogwild" and device.type != "cpu"):
        if name != "auto":
            raise UserError(f"{config.kind} cannot run in several processes on {name}. Use --device cpu.")
        device = torch.device("cpu")
    if device.type == "cpu":
        if config.backend == "nccl":
            raise UserError(
                "NCCL is for CUDA devices, and this run is on the CPU. Set parallel.backend=gloo."
            )
        return device
    if device.index is not None or local_rank >= torch.cuda.device_count():
        raise UserError(
            f"Each process needs a GPU of its own, and this machine shows {torch.cuda.device_count()}. "
            "Give --device cuda, with no number, and at most so many processes."
        )
    return torch.device("cuda", local_rank)


def backend_for(device: torch.device, config: ParallelConfig) -> str:
    return config.backend if config.backend != "auto" else "nccl" if device.type == "cuda" else "gloo"


@contextmanager
def _connected(backend: str, place: Group, store: Any) -> Iterator[Group]:
    if backend == "nccl":
        torch.cuda.set_device(place.local_rank)
    logger = logging.getLogger("parelm")
    level = logger.level
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size)
    try:
        if not place.is_rank_zero:
            logger.setLevel(logging.ERROR)
        channel = dist.new_group(backend="gloo", timeout=_PATIENCE)
        yield Group(place.rank, place.size, place.local_rank, place.local_size, channel)
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            reason = str(error).strip().partition("\n")[0][-200:]
            raise relayed(RunError(f"Lost contact with another process ({reason}). {_RESUME}")) from error
        raise
    finally:
        logger.setLevel(level)
        dist.destroy_process_group()


def _fresh_store(place: Group) -> Any:
    """torchrun keeps one store through its restarts, with the addresses of processes that have died.

    No count of restarts is the same on all nodes, so rank zero hands each of the others a new prefix.
    """
    store, _, _ = next(
        dist.rendezvous("env://", place.rank, place.size, timeout=timedelta(seconds=_SECONDS_TO_MEET))
    )
    token, deadline = uuid.uuid4().hex, time.monotonic() + _SECONDS_TO_MEET
    if not place.is_rank_zero:
        store.set(f"parelm/asks/{place.rank}", token)
        token = store.get(f"parelm/answers/{token}").decode()
        store.set(f"{token}/joined/{place.rank}", "")
    while place.is_rank_zero and (
        late := [n for n in range(1, place.size) if not store.check([f"{token}/joined/{n}"])]
    ):
        if time.monotonic() > deadline:
            raise RunError(f"Process {late[0]} did not join the run. See what its machine has printed.")
        for question in (f"parelm/asks/{rank}" for rank in late):
            if store.check([question]):
                store.set(f"parelm/answers/{store.get(question).decode()}", token)
        time.sleep(0.05)
    return dist.PrefixStore(token, store)


@contextmanager
def launched_group(device_name: str, config: ParallelConfig) -> Iterator[Group]:
    """The processes that torchrun's variables describe. A program that made its own group keeps it to itself."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1 or not {"RANK", "MASTER_ADDR"} <= os.environ.keys() or dist.is_initialized():
        yield ALONE
        return
    rank = int(os.environ["RANK"])
    place = Group(
        rank, size, int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    )
    if config.kind == "hogwild" and place.local_size != size:
        raise UserError(
            "Hogwild's workers share memory, so they must be on one machine. Set parallel.kind=ddp."
        )
    backend = backend_for(device_for(device_name, config, size, place.local_rank), config)
    with _connected(backend, place, _fresh_store(place)) as group:
        yield group


@contextmanager
def _sharing_this_machine(threads: int) -> Iterator[None]:
    """A local group talks over the loopback interface alone, and divides the cores."""
    before, interface = torch.get_num_threads(), {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    names = [name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ]
    added = {} if interface is None else dict.fromkeys(names, interface)
    os.environ.update(added)
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        for name in added:
            del os.environ[name]


class _Worker:
    """A child process. It ends itself when its standard input closes, so it cannot outlive this one."""

    def __init__(self, module: str, rank: int, arguments: list[str], scratch: Path) -> None:
        self._rank, self._log = rank, scratch / f"{rank}.log"
        # For the user's own parts.
        paths = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(rank), *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": str(torch.get_num_threads())},
                start_new_session=True,  # Ctrl-C reaches rank zero, which tells the others when to stop.
            )

    def wait_until_ready(self) -> None:
        assert self.process.stdout is not None
        if _READY not in iter(self.process.stdout.readline, b""):
            raise RunError(self.failure() or f"Process {self._rank} did not start.")

    def failure(self) -> str | None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        if not (status := self.process.returncode):
            return None
        how = f"was killed by signal {-status}" if status < 0 else f"failed with status {status}"
        return (
            f"Process {self._rank} {how}. {self._log.read_text(errors='replace').strip()[-1500:] or _RESUME}"
        )

    def end(self) -> None:
        self.process.kill()
        self.process.communicate()


@contextmanager
def local_group(size: int, backend: str, module: str) -> Iterator[Group]:
    """This process is rank zero, and the others run `module`, which must call `join_local_group`."""
    if dist.is_initialized():
        raise UserError("This program already has a process group. Leave processes at 1, or start it alone.")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="parelm-")))
        stack.enter_context(_sharing_this_machine(max(1, torch.get_num_threads() // size)))
        workers = []
        for rank in range(1, size):
            workers.append(_Worker(module, rank, [str(size), backend, str(scratch / "store")], scratch))
            stack.callback(workers[-1].end)
        for worker in workers:
            worker.wait_until_ready()
        try:
            with _connected(
                backend, Group(0, size, 0, size), dist.FileStore(str(scratch / "store"), size)
            ) as group:
                yield group
        except RunError as error:
            if error.__cause__ is None or not isinstance(error.__cause__, RuntimeError):
                raise
            failures = [found for worker in workers if (found := worker.failure())]
            causes = [failure for failure in failures if "Lost contact" not in failure]
            raise RunError(causes[0] if causes else str(error)) from None


def _end_with_rank_zero() -> NoReturn:
    while os.read(0, 1):
        pass
    os._exit(1)


@contextmanager
def join_local_group() -> Iterator[Group]:
    rank, size, backend, store = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4]
    threading.Thread(target=_end_with_rank_zero, daemon=True).start()
    os.write(1, _READY)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Nobody reads it from here on.
    with _connected(backend, Group(rank, size, rank, size), dist.FileStore(store, size)) as group:
        yield group
