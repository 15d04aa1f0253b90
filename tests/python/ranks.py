"""A group of processes on loopback, which lives for many tests and runs a function on every rank."""

import multiprocessing
import os
import pickle
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

PATIENCE = 120  # seconds; on a GPU, a first call compiles


def serve(rank, size, store, connection):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    # NCCL needs a GPU for each rank. With fewer, gloo carries the CUDA tensors too.
    backend = "gloo"
    if torch.cuda.device_count() >= size:
        torch.cuda.set_device(rank)
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=PATIENCE), size, rank)
    while task := pickle.loads(connection.recv_bytes()):
        function, arguments = task
        try:
            answer = function(*arguments), None
        except BaseException:
            answer = None, f"rank {rank}: {traceback.format_exc()}"
        connection.send_bytes(pickle.dumps(answer))
    dist.destroy_process_group()


class Ranks:
    def __init__(self, size, folder):
        context = multiprocessing.get_context("forkserver")
        # Imports take longer than the tests, so ranks share them. With a GPU, they might start CUDA before the fork.
        slow = ["pytest", "maskl.experimental.distributed", "torch._dynamo", "torch.distributed.tensor"]
        context.set_forkserver_preload([] if torch.cuda.is_available() else slow)
        self.size = size
        self._broken = False
        self._connections, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self._connections.append(ours)
            self._processes.append(context.Process(target=serve, args=(rank, size, folder / "store", theirs)))
            self._processes[-1].start()
            theirs.close()

    def run(self, function, *arguments):
        """What each rank returns."""
        assert not self._broken, "an earlier test left the ranks out of step"
        self._broken = True
        self._send((function, arguments))
        results = []
        for connection in self._connections:
            assert connection.poll(PATIENCE), "a rank hangs"
            result, failure = pickle.loads(connection.recv_bytes())
            assert failure is None, failure
            results.append(result)
        self._broken = False
        return results

    def close(self):
        if not self._broken:
            self._send(None)
        for process in self._processes:
            process.join(0 if self._broken else 10)
            process.kill()

    def _send(self, task):
        for connection in self._connections:
            connection.send_bytes(pickle.dumps(task))
