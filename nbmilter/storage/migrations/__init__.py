"""Store migrations. `versions/NNNN_description.py` converts format NNNN - 1 to format NNNN.

This module only lists the files. `runner` imports Alembic, and is imported only to migrate.
"""

from pathlib import Path

# The entry of the key-value store that has the format version. Every release reads it.
FORMAT_VERSION_KEY = "format_version"


def list_migrations() -> list[tuple[int, str]]:
    """Return the format version and the module name of each migration, in ascending order."""
    paths = Path(__file__).with_name("versions").glob("[0-9][0-9][0-9][0-9]_*.py")
    return sorted((int(path.name[:4]), f"{__name__}.versions.{path.stem}") for path in paths)


FORMAT_VERSION = list_migrations()[-1][0]
