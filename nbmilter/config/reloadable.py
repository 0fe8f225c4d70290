"""The settings of a running process, which SIGHUP replaces."""

from pathlib import Path

from msgspec.structs import replace

from nbmilter.config.loader import load_settings
from nbmilter.config.root import Settings

RESTART_REQUIRED_KEYS = (
    "state_dir",
    "store",
    "workers",
    "hostname",
    "proxy",
    "milter",
    "submission",
    "spamd",
    "http",
)


def _build_indexes(settings: Settings) -> Settings:
    """Fill the cached list indexes, which the next message would otherwise wait for."""
    _ = settings.allow_index, settings.deny_index
    return settings


class ReloadableSettings:
    """Holds the settings in `current`, which a reload replaces. Don't cache that attribute."""

    def __init__(self, path: Path | None, current: Settings) -> None:
        self.path = path
        self.current = _build_indexes(current)

    def reload(self) -> list[str]:
        """Reload the file, and return the changed keys that take effect only after a restart.

        Raises SettingsError, and then leaves `current` unchanged. It may run in a thread: readers
        see the old settings until the new ones are complete.
        """
        loaded = load_settings(self.path)
        running_values = {key: getattr(self.current, key) for key in RESTART_REQUIRED_KEYS}
        self.current = _build_indexes(replace(loaded, **running_values))
        return [key for key, value in running_values.items() if getattr(loaded, key) != value]
