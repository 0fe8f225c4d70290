"""Detection of files that are open for writing in the drop directories, whoever owns them.

Only a file's owner can take a lease on it, but inotify(7) needs only read access to the directory.
"""

import os
import time
import weakref
from contextlib import suppress
from pathlib import Path

from inotify_simple import INotify, flags

# Events can be lost, so a file that is unchanged for this long counts as closed.
WRITER_TIMEOUT_SECONDS = 3600

_EVENT_MASK = (
    flags.MODIFY
    | flags.CLOSE_WRITE
    | flags.MOVED_FROM
    | flags.MOVED_TO
    | flags.CREATE
    | flags.DELETE
)


class OpenWriterTracker:
    """Tracks the writes made on this machine since a directory was passed to `watch_directory`."""

    def __init__(self) -> None:
        self._inotify: INotify | None = None
        self._directories: dict[int, str] = {}  # By watch descriptor.
        self._open_files: dict[Path, int] = {}  # The mask of each file's last event.

    def watch_directory(self, directory: str) -> None:
        # The directory may be gone or unreadable, or an inotify limit reached. Its files are then
        # checked only by age and by lease, and the next scan tries again.
        with suppress(OSError):
            if self._inotify is None:
                self._inotify = INotify()
                weakref.finalize(self, self._inotify.close)
            self._directories[self._inotify.add_watch(directory, _EVENT_MASK)] = directory

    def read_events(self) -> None:
        for event in self._inotify.read(timeout=0) if self._inotify else ():
            if not event.name:  # The directory was removed, or the event queue overflowed.
                self._directories.pop(event.wd, None)
            elif directory := self._directories.get(event.wd):
                if event.mask in (flags.MODIFY, flags.CREATE):
                    self._open_files[Path(directory, event.name)] = event.mask
                else:
                    self._open_files.pop(Path(directory, event.name), None)

    def has_writer(self, path: Path, status: os.stat_result) -> bool:
        """Return whether `path` is open for writing. Take `status` before calling `read_events`."""
        mask = self._open_files.get(path)
        # A new hard link is complete, and produces IN_CREATE but never IN_CLOSE_WRITE.
        is_open = mask == flags.MODIFY or (mask == flags.CREATE and not status.st_size)
        return is_open and time.time() - status.st_ctime < WRITER_TIMEOUT_SECONDS
