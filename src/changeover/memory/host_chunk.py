"""A chunk of host memory: a memfd, and an unnamed file that holds its contents while it sleeps.

A buffer in memory would save nothing here. The kernel can reclaim a file's pages.
"""

import ctypes
import errno
import mmap
import os
import tempfile
from typing import IO

import torch

from changeover.errors import ChangeoverError
from changeover.memory import host
from changeover.memory.chunk import Chunk, NoRoom, round_up

_COPY_BYTES = 256 << 20


def _new_memory(nbytes: int) -> int:
    try:
        return host.memfd(nbytes)
    except OSError as error:
        limit = " (raise `ulimit -n`)" if error.errno == errno.EMFILE else ""
        raise NoRoom(f"the host refused {nbytes >> 20:,} MiB of memory: {error.strerror}{limit}") from None


class HostChunk(Chunk):
    def __init__(self, device: torch.device, nbytes: int, keep: bool) -> None:
        nbytes = round_up(nbytes, mmap.PAGESIZE)
        self._fd: int | None = _new_memory(nbytes)
        self._file: IO[bytes] | None = None
        try:
            address = host.map_at(None, nbytes, self._fd)
        except OSError as error:
            self._close_descriptor()
            raise NoRoom(f"the host refused to map {nbytes >> 20:,} MiB: {error.strerror}") from None
        super().__init__(device, address, nbytes, keep)

    def save(self) -> None:
        memory, done = memoryview((ctypes.c_char * self.nbytes).from_address(self.address)), 0
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            while done < self.nbytes:
                done += os.pwrite(self._file.fileno(), memory[done : done + _COPY_BYTES], done)
        except OSError as error:
            self.discard_backup(for_good=True)
            raise ChangeoverError(
                f"can't keep {self.nbytes >> 20:,} MiB in {tempfile.gettempdir()} during sleep "
                f"({error.strerror}); make room there, or set TMPDIR"
            ) from None

    def settled(self) -> bool:
        return True

    def release(self) -> None:
        host.map_at(self.address, self.nbytes, self._file.fileno() if self.keep and self._file else None)
        self._close_descriptor()
        self.awake = False

    def acquire(self) -> None:
        fd, done = _new_memory(self.nbytes), 0
        try:
            while self.keep and self._file is not None and done < self.nbytes:
                done += os.sendfile(fd, self._file.fileno(), done, _COPY_BYTES)
            host.map_at(self.address, self.nbytes, fd, populate=self.keep)
        except BaseException as error:
            os.close(fd)
            if isinstance(error, OSError):
                raise NoRoom(f"the host refused {self.nbytes >> 20:,} MiB: {error.strerror}") from None
            raise
        self._fd, self.awake = fd, True

    def discard_backup(self, *, for_good: bool) -> None:
        if self._file is not None:  # before the kernel troubles to write it to a disk
            self._file.close()
            self._file = None

    def descriptor(self) -> int:
        assert self._fd is not None
        return self._fd

    def contents(self) -> int | None:
        return self.address if self.awake or self.keep else None

    def _close_descriptor(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _free(self) -> None:
        host.unmap(self.address, self.nbytes)
        self._close_descriptor()
        self.discard_backup(for_good=True)
