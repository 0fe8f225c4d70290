import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.basics import require_program


def count_open_descriptors(pid):
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def measure_memory_mb(pids):
    """Return the total proportional set size of `pids`, which counts shared pages once."""
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(text.split("Pss:")[1].split()[0]) for text in rollups) / 1024


class Disk:
    def __init__(self, directory):
        self._filler_path = directory / "filler"

    def fill(self):
        with self._filler_path.open("ab", buffering=0) as file, suppress(OSError):
            while True:
                file.write(bytes(2**16))

    def free(self):
        self._filler_path.unlink(missing_ok=True)


@contextmanager
def mount_small_disk(directory, megabytes):
    """Mount a tmpfs of `megabytes` on `directory`."""
    require_program("mount", root=True)
    directory.mkdir(parents=True)
    options = f"size={megabytes}m,mode=700"
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", options, "tmpfs", os.fspath(directory)], check=True
    )
    try:
        yield Disk(directory)
    finally:
        subprocess.run(["umount", "--lazy", os.fspath(directory)], check=True)
