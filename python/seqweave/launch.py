"""Runs a function on several ranks: processes of its own on loopback, or torchrun's."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from seqweave_ops import backend

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# After one rank fails, the others get this long to say why: the first to speak may be a victim.
_GRACE_SECONDS = 1.0


class RankError(RuntimeError):
    """A rank raised, died or did not answer. The message has its traceback."""


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def is_leader() -> bool:
    """Whether this process should print `run`'s results: under torchrun every rank gets them."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def run(
    function: Callable[..., Any],
    ranks: int,
    *args: Any,
    device: str | None = None,
    share_gpu: bool = False,
    timeout: float = 600.0,
) -> list[Any]:
    """Call `function(group, device, *args)` on each rank, and give the results in rank order.

    `function` is defined at module level; it, `args` and the results are pickled. Under torchrun
    its processes are the ranks, whatever `ranks` says.

    device: "cuda" (NCCL) or "cpu" (gloo). By default "cuda" if there is a GPU for every rank.
    share_gpu: let ranks share GPUs where there are too few. Good for correctness, not for timing.
    timeout: the seconds that a rank waits for the others in a collective.
    """
    backend.transport()  # Compile, or warn, once and before any rank is kept waiting.
    if under_torchrun():
        return _join_torchrun(function, args, device, share_gpu, timeout)
    with Ranks(ranks, device=device, share_gpu=share_gpu, group_timeout=timeout) as pool:
        return pool.run(function, *args)


class Ranks:
    """Processes that form one group on loopback, and run one function after another.

    `start_method` is multiprocessing's, and `environment` is added to each rank's.
    """

    def __init__(
        self,
        size: int,
        *,
        device: str | None = None,
        share_gpu: bool = False,
        group_timeout: float = 600.0,
        threads: int | None = None,
        start_method: str = "spawn",
        environment: Mapping[str, str] | None = None,
    ) -> None:
        if size < 1:
            raise ValueError(f"the number of ranks must be at least 1, not {size}")
        device = _device_type(device, size, share_gpu)
        threads = threads or max(1, torch.get_num_threads() // size)
        environment = {
            "GLOO_SOCKET_IFNAME": _LOOPBACK,
            "NCCL_SOCKET_IFNAME": _LOOPBACK,
            **(environment or {}),
        }
        # Ranks meet through a file, because a TCP store listens on every interface.
        self._directory = tempfile.TemporaryDirectory(prefix="seqweave-")
        store = os.path.join(self._directory.name, "store")
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        context: Any = multiprocessing.get_context(start_method)
        try:
            for rank in range(size):
                ours, theirs = context.Pipe()
                settings = rank, size, store, device, group_timeout, threads, environment
                process = context.Process(target=_serve, args=(theirs, *settings))
                process.start()
                theirs.close()
                self._pipes.append(ours)
                self._processes.append(process)
            self._collect(group_timeout, keep_failures=False)
        except BaseException:
            self.close(kill=True)
            raise

    @property
    def closed(self) -> bool:
        return not self._processes

    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        timeout: float | None = None,
        keep_failures: bool = False,
    ) -> list[Any]:
        """Call `function(group, device, *args)` on each rank, for at most `timeout` seconds.

        Any failure ends the ranks and raises RankError. With `keep_failures` the other ranks
        finish first, and a failed rank's result is its RankError.
        """
        if self.closed:
            raise RuntimeError("these ranks have ended")
        # Not multiprocessing's pickler, under which the ranks would share each tensor's memory.
        job = pickle.dumps((function, args))
        try:
            for pipe in self._pipes:
                pipe.send_bytes(job)
            return self._collect(timeout, keep_failures)
        except BaseException:
            self.close(kill=True)
            raise

    def close(self, kill: bool = False) -> None:
        for pipe in self._pipes:
            pipe.close()
        deadline = time.monotonic() + (0 if kill else 30)
        for process in self._processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
        for process in self._processes:
            process.join()
        self._pipes, self._processes = [], []
        self._directory.cleanup()

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _collect(self, timeout: float | None, keep_failures: bool) -> list[Any]:
        deadline = None if timeout is None else time.monotonic() + timeout
        pending: dict[Any, int] = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        results: list[Any] = [RankError(f"rank {rank} did not answer") for rank in pending.values()]
        while pending:
            ready = wait(list(pending), None if deadline is None else deadline - time.monotonic())
            if not ready:
                break
            for pipe in ready:
                rank = pending.pop(pipe)
                results[rank] = self._receive(rank)
                if isinstance(results[rank], RankError) and not keep_failures:
                    deadline = time.monotonic() + _GRACE_SECONDS
        if failures := [str(result) for result in results if isinstance(result, RankError)]:
            self.close(kill=True)
            if not keep_failures:
                raise RankError("\n".join(failures))
        return results

    def _receive(self, rank: int) -> Any:
        try:
            return pickle.loads(self._pipes[rank].recv_bytes())
        except (EOFError, ConnectionResetError):
            self._processes[rank].join(_GRACE_SECONDS)
            return RankError(f"rank {rank} died with exit code {self._processes[rank].exitcode}")


def _device_type(asked: str | None, local_ranks: int, share_gpu: bool) -> str:
    if asked not in (None, "cpu", "cuda"):
        raise ValueError(f'device must be "cpu" or "cuda", not {asked!r}')
    gpus, needed = torch.cuda.device_count(), 1 if share_gpu else local_ranks
    if gpus < needed and (asked == "cuda" or (share_gpu and asked is None)):
        raise ValueError(f"{local_ranks} ranks on CUDA need {needed} GPU(s), but {gpus} were found")
    return asked or ("cuda" if gpus >= needed else "cpu")


def _init_group(
    device_type: str, local_rank: int, local_ranks: int, timeout: float, **rendezvous: Any
) -> torch.device:
    limit = timedelta(seconds=timeout)
    if device_type == "cpu":
        dist.init_process_group("gloo", timeout=limit, **rendezvous)
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if gpus < local_ranks:
        # NCCL lets ranks share a card only if it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"seqweave-{rendezvous['rank']}"
        os.environ.update(NCCL_IB_DISABLE="1", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    device = torch.device("cuda", local_rank % gpus)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", timeout=limit, device_id=device, **rendezvous)
    return device


def _join_torchrun(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    device_type: str | None,
    share_gpu: bool,
    timeout: float,
) -> list[Any]:
    local_rank = int(os.environ["LOCAL_RANK"])
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    device_type = _device_type(device_type, local_ranks, share_gpu)
    # torchrun's store outlives each group, so a second run would read the first's addresses.
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    store = dist.PrefixStore(f"seqweave/run/{store.add(f'seqweave/runs/{rank}', 1)}", store)
    device = _init_group(
        device_type, local_rank, local_ranks, timeout, store=store, rank=rank, world_size=size
    )
    results: list[Any] = [None] * size
    dist.all_gather_object(results, function(dist.group.WORLD, device, *args))
    dist.destroy_process_group()
    return results


def _serve(
    pipe: Connection,
    rank: int,
    size: int,
    store: str,
    device_type: str,
    timeout: float,
    threads: int,
    environment: Mapping[str, str],
) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(environment)
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore", backend.FallbackWarning)  # `run` has given it already.
    try:
        meeting = {"store": dist.FileStore(store, size), "rank": rank, "world_size": size}
        device = _init_group(device_type, rank, size, timeout, **meeting)
        pipe.send_bytes(pickle.dumps(None))
        while job := _next_job(pipe):
            function, args = pickle.loads(job)
            pipe.send_bytes(pickle.dumps(function(dist.group.WORLD, device, *args)))
    except BaseException:
        pipe.send_bytes(pickle.dumps(RankError(f"rank {rank} failed:\n{traceback.format_exc()}")))
        _next_job(pipe)  # Leaving now would bury this error under the peers' lost connections.
    else:
        dist.destroy_process_group()


def _next_job(pipe: Connection) -> bytes:
    try:
        return pipe.recv_bytes()
    except (EOFError, ConnectionResetError):
        return b""


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
