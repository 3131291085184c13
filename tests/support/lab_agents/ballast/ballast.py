"""Adds a heap and a file to examples/chat, and routes that change, check and free them."""

import mmap
import os
import random
import re
import zlib
from pathlib import Path

from main import app, sql

BLOCK = 2**20
PAGE = 4096
FILE = Path("/data/ballast")
SCRATCH = Path("/data/scratch")
heap, served = [], []


def available():
    return int(re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[1]) * 1024


def disk_checksum():
    """The guest's cache is dropped first, so that this reads the disk."""
    with FILE.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return zlib.crc32(file.read(), len(sql("SELECT rowid FROM messages")))


def checksums(blocks):
    return {"blocks": len(heap), "heap": zlib.crc32(repr(blocks).encode()), "disk": disk_checksum()}


@app.post("/grow")
async def grow(mib: int, spare_mib: int):
    """Grow the heap to this size, or until only the spare memory is left."""
    while len(heap) < mib and available() > spare_mib * BLOCK:
        heap.append(mmap.mmap(-1, BLOCK, mmap.MAP_PRIVATE))  # malloc might keep what is freed
        heap[-1].write(os.urandom(BLOCK))
    FILE.write_bytes(os.urandom(64 * PAGE))
    return checksums([zlib.crc32(block) for block in heap])


@app.post("/change")
async def change(seed: int):
    """Report the checksums that were found, and those after a few pages have changed."""
    generator, blocks = random.Random(seed), [zlib.crc32(block) for block in heap]
    found = checksums(blocks)
    if heap:
        number = generator.randrange(len(heap))
        for page in generator.sample(range(0, BLOCK, PAGE), 16):
            heap[number][page : page + PAGE] = generator.randbytes(PAGE)
        blocks[number] = zlib.crc32(heap[number])
    with FILE.open("r+b") as file:
        file.seek(generator.randrange(64) * PAGE)
        file.write(generator.randbytes(PAGE))
    sql("INSERT INTO messages VALUES ('user', ?)", str(seed))
    return {"found": found, "left": checksums(blocks)}


@app.post("/touch")
async def touch():
    """Serve a typical request: store a row, and change one block of the heap."""
    sql("INSERT INTO messages VALUES ('user', 'hello')")
    served.append(len(served))
    if heap:
        heap[len(served) % len(heap)][:] = os.urandom(BLOCK)
    return {"blocks": len(heap), "served": len(served)}


@app.post("/write")
async def write(mib: int):
    noise = os.urandom(BLOCK)
    with SCRATCH.open("wb") as file:
        file.writelines([noise] * mib)
    return {}


@app.post("/free")
async def free():
    heap.clear()
    SCRATCH.unlink(missing_ok=True)
    return {}
