"""The paths under feedback/ that both the drop directory collector and the status use."""

from pathlib import Path

from nbmilter.config.root import Settings

SET_ASIDE_DIRECTORY = "set-aside"
REASON_SUFFIX = ".reason.txt"


def get_feedback_directory(settings: Settings) -> Path:
    return settings.state_dir / "feedback"
