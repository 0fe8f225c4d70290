"""Recognition of executable and disguised file names."""

import string
import unicodedata
from collections.abc import Sequence

from nbmilter.mail.attachments.content import AttachmentContent
from nbmilter.mail.text import remove_invisible_characters

MAX_SMALL_ARCHIVE_FILES = 2


def _split_words(words: str) -> frozenset[str]:
    return frozenset(words.split())


_EXECUTABLE = _split_words(
    "appx appxbundle cpl exe hta jse lnk msc msi msix msixbundle msp pif scf scr vbe vbs wsf wsh "
    "xll"
)
# Source trees contain these, so a large archive may.
_SCRIPT = _split_words("bat cmd jar js ps1")
# Harmless unless they follow a decoy, as in `invoice.pdf.html`. Domain names end in `com`.
_ACTIVE = _split_words("com htm html iso shtml svg url xhtml")
_DOCUMENT_DECOYS = _split_words("doc docx pdf ppt pptx rtf xls xlsx")
_DECOYS = _DOCUMENT_DECOYS | _split_words(
    "avi bmp csv gif htm html jpeg jpg mov mp3 mp4 mpeg mpg ods odt png rar tif tiff txt wav zip"
)
_RIGHT_TO_LEFT_OVERRIDE = "\u202e"


def get_extensions(name: str) -> tuple[str, str]:
    """Return the last two extensions of `name`, as Windows reads it. Each may be empty."""
    name = name.partition("\0")[0]
    if not name.isascii():
        name = unicodedata.normalize("NFKC", remove_invisible_characters(name[-1000:]))
    base_name = name.rstrip(string.whitespace + ".").replace("\\", "/").rpartition("/")[2].lower()
    stem, separator, last = base_name.rpartition(".")
    if not separator:
        return "", ""
    _, separator, previous = stem.rstrip(string.whitespace + "._").rpartition(".")
    return previous if separator else "", last


def inspect_file_names(names: Sequence[str], *, is_archive: bool = False) -> AttachmentContent:
    """Return content that has only the first executable and the first disguised of `names`."""
    executable_name = disguised_name = ""
    is_large_archive = is_archive and len(names) > MAX_SMALL_ARCHIVE_FILES
    for name in names:
        previous, last = get_extensions(name)
        if last in _EXECUTABLE:
            is_executable, is_disguised = True, previous in _DECOYS
        elif last in _SCRIPT and is_large_archive:
            is_executable, is_disguised = False, previous in _DOCUMENT_DECOYS and "/" not in name
        elif last in _SCRIPT:
            is_executable, is_disguised = not (is_archive and last == "js"), previous in _DECOYS
        else:
            is_executable = False
            is_disguised = last in _ACTIVE and previous in _DOCUMENT_DECOYS and not is_large_archive
        if is_disguised or _RIGHT_TO_LEFT_OVERRIDE in name:
            disguised_name = disguised_name or name
        elif is_executable:
            executable_name = executable_name or name
    return AttachmentContent(executable_name=executable_name, disguised_name=disguised_name)
