"""The current errors of this host's training jobs, in a file so that they need no database."""

import json
from contextlib import suppress

from nbmilter.config.root import Settings
from nbmilter.util.files import write_durably

FORMAT_VERSION = 1
REFIT_JOB = "refitting"
_FILE_NAME = "learning-problems.json"


def write_job_errors(settings: Settings, errors: dict[str, str]) -> None:
    """Replace the stored error messages with `errors`, which is keyed by job name."""
    path = settings.state_dir / _FILE_NAME
    with suppress(OSError):  # The job's error may be a full disk. The scheduler has logged it.
        if errors:
            document = json.dumps({"format": FORMAT_VERSION, "problems": errors})
            write_durably(path, [document.encode()])
        else:
            path.unlink(missing_ok=True)


def read_job_errors(settings: Settings) -> dict[str, str]:
    """Return the error message of each failing job, by job name."""
    try:
        document = json.loads((settings.state_dir / _FILE_NAME).read_bytes())
    except FileNotFoundError:
        return {}
    return dict(document["problems"]) if document["format"] == FORMAT_VERSION else {}
