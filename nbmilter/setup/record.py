"""What `setup` has changed on this host, stored for later runs and for `--undo`."""

from pathlib import Path

import msgspec

from nbmilter.errors import InvalidInputError

# Not in the state directory: root acts on the record, so the service must not be able to write it.
RECORD_PATH = Path("/var/lib/nbmilter-setup.json")


class FileRecord(msgspec.Struct):
    original: bytes | None  # None if the file did not exist.
    installed: bytes


class ValueEdit(msgspec.Struct):
    original: str | None  # None if it was not set.
    installed: str


class PostfixEdits(msgspec.Struct):
    parameters: dict[str, ValueEdit] = {}  # Of main.cf, by name.
    options: dict[str, dict[str, ValueEdit]] = {}  # Of master.cf, by `name/type` and then name.
    added_services: list[str] = []
    milter_endpoint: str = ""  # Identifies nbmilter's entry in a list of milters.


class SetupRecord(msgspec.Struct):
    files: dict[str, FileRecord] = {}
    postfix_edits: PostfixEdits = msgspec.field(default_factory=PostfixEdits)
    created_directories: list[str] = []
    data_directories: list[str] = []  # Owned by the service's user.
    created_user: bool = False
    created_link: bool = False
    was_running: bool = False  # The daemon, before the first run.
    was_enabled: bool = False
    program_version: str = ""
    verified_settings: bytes = b""  # The settings file with which the last run succeeded.
    smtp_service: str = ""  # The value of --smtp-service.
    is_complete: bool = False  # False while a run is in progress, and after one was killed.


def load_record() -> SetupRecord | None:
    try:
        return msgspec.json.decode(RECORD_PATH.read_bytes(), type=SetupRecord)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise InvalidInputError(f"{RECORD_PATH} is corrupt: {error}") from error
