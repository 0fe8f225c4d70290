"""Read-only access to mail over IMAP, always with verified TLS."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import NamedTuple
lazy import ssl

lazy from imapclient import IMAPClient
lazy from imapclient.exceptions import IMAPClientError, LoginError

from nbmilter.errors import (
    InvalidInputError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
    UserError,
)
from nbmilter.mailboxes.discovery import is_trainable
from nbmilter.mailboxes.imap_url import ImapAccount, ImapUrl
from nbmilter.mailboxes.reader import ErrorHandler, RawMessage
from nbmilter.mailboxes.roles import Role, get_path_role

TIMEOUT_SECONDS = 60
MAX_MESSAGE_BYTES = 256 << 20
_FETCH_BATCH_SIZE = 200
_FETCH_BATCH_BYTES = 16 << 20
# For each special-use flag (RFC 6154, RFC 8457), a folder name with the same role, by precedence.
# The virtual folders All, Flagged and Important are skipped like Trash: they repeat other folders.
_FOLDER_NAMES_BY_FLAG = frozendict(
    {
        rb"\trash": "Trash",
        rb"\drafts": "Drafts",
        rb"\all": "Trash",
        rb"\flagged": "Trash",
        rb"\important": "Trash",
        rb"\junk": "Junk",
        rb"\sent": "Sent",
        rb"\archive": "Archive",
    }
)
_UNSELECTABLE_FLAGS = frozenset({rb"\noselect", rb"\nonexistent"})
_MAILDIR_FLAGS = frozendict({rb"\seen": "S", rb"\deleted": "T", rb"\draft": "D"})


class ImapFolder(NamedTuple):
    """A folder, and the UIDs of the messages that were selected for training, oldest first."""

    source: ImapSource
    url: ImapUrl
    role: Role
    uid_validity: int = 0
    uids: tuple[int, ...] = ()

    @property
    def path(self) -> str:
        return str(self.url)

    @property
    def name(self) -> str:
        return self.url.folder_name

    @property
    def owner(self) -> str:
        return self.url.account.user

    def iter_messages(self, on_error: ErrorHandler, skip: int = 0) -> Iterator[RawMessage]:
        """Yield the messages in `uids[skip:]`, except those that have been expunged since."""
        try:
            with self.source.connect(self.url) as connection:
                status = connection.select_folder(self.url.folder_name, readonly=True)
                if status[b"UIDVALIDITY"] != self.uid_validity:
                    raise UnavailableError(f"the UIDVALIDITY of {self.url} changed. Try again")
                for uids in self._batch_uids(connection, self.uids[skip:], on_error):
                    response = connection.fetch(uids, ["BODY.PEEK[]"])
                    for uid in uids:
                        if content := response.get(uid, {}).get(b"BODY[]"):
                            yield RawMessage(f"{self.url};UID={uid}", content)
        except UserError as error:
            on_error(error)

    def _batch_uids(
        self, connection: IMAPClient, uids: Sequence[int], on_error: ErrorHandler
    ) -> Iterator[list[int]]:
        """Split `uids` into batches of at most _FETCH_BATCH_BYTES, or of one larger message."""
        for candidate_uids in batched(uids, _FETCH_BATCH_SIZE, strict=False):
            response = connection.fetch(candidate_uids, ["RFC822.SIZE"])
            batch: list[int] = []
            batch_bytes = 0
            for uid in candidate_uids:
                size = response.get(uid, {}).get(b"RFC822.SIZE", 0)
                if size > MAX_MESSAGE_BYTES:
                    limit = f"the limit is {MAX_MESSAGE_BYTES:,}"
                    on_error(InvalidInputError(f"{self.url};UID={uid} has {size:,} bytes, {limit}"))
                    continue
                if batch and batch_bytes + size > _FETCH_BATCH_BYTES:
                    yield batch
                    batch, batch_bytes = [], 0
                batch.append(uid)
                batch_bytes += size
            yield batch


@dataclass(frozen=True)
class ImapSource:
    """The credentials and trust anchors for IMAP connections.

    `get_password` is called with the account that authenticates: that of `master_user` if set.
    """

    get_password: Callable[[ImapAccount], str] = field(repr=False)
    master_user: str | None = None
    ca_file: Path | None = None

    def request_passwords(self, sources: Iterable[Path | ImapUrl]) -> None:
        """Call `get_password` for each URL now, so that no prompt interrupts an import."""
        for url in sources:
            if isinstance(url, ImapUrl):
                self.get_password(self._get_login_account(url))

    def find_folders(self, url: ImapUrl, on_error: ErrorHandler) -> list[ImapFolder]:
        """Return the account's personal folders with their roles, or the one that `url` names."""
        folders = []
        with self.connect(url) as connection:
            for name, role in _list_roles(connection).items():
                folder_url = url._replace(folder_name=name)
                if url.folder_name not in ("", name):
                    continue
                if role in ("never", "other"):
                    folders.append(ImapFolder(self, folder_url, role))
                    continue
                try:
                    folders.append(self._examine_folder(connection, folder_url, role))
                except NotFoundError as error:
                    on_error(error)
        if url.folder_name and not folders:
            raise NotFoundError(f"{url} does not exist")
        return folders

    def iter_messages(self, url: ImapUrl, on_error: ErrorHandler) -> Iterator[RawMessage]:
        """Yield the messages of the folder `url`, except deleted ones and drafts."""
        try:
            if not url.folder_name:
                raise InvalidInputError(f"{url} needs a folder, such as {url}INBOX")
            with self.connect(url) as connection:
                folder = self._examine_folder(connection, url, "archive")
        except UserError as error:
            on_error(error)
        else:
            yield from folder.iter_messages(on_error)

    @contextmanager
    def connect(self, url: ImapUrl) -> Iterator[IMAPClient]:
        """Yield an authenticated connection. Network and protocol errors become UserError."""
        account = url.account
        login_account = self._get_login_account(url)
        password = self.get_password(login_account)
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise InvalidInputError(f"{self.ca_file} is not a PEM certificate: {error}") from error
        try:
            with IMAPClient(
                account.host,
                account.port,
                ssl=account.scheme == "imaps",
                ssl_context=context,
                timeout=TIMEOUT_SECONDS,
            ) as connection:
                if account.scheme == "imap":
                    connection.starttls(context)
                if self.master_user:
                    connection.plain_login(self.master_user, password, account.user)
                elif connection.has_capability("AUTH=PLAIN"):  # Unlike LOGIN, it allows UTF-8.
                    connection.plain_login(account.user, password)
                else:
                    connection.login(account.user, password)
                yield connection
        except ssl.SSLCertVerificationError as error:
            raise UnavailableError(
                f"the TLS certificate of {account.host} is not trusted: {error.verify_message} "
                "(for a private CA or a self-signed certificate, use --ca-file)"
            ) from error
        except LoginError as error:
            raise PermissionDeniedError(
                f"{url} refused the login of {login_account.user}: {error}"
            ) from error
        except (IMAPClientError, OSError, UnicodeError) as error:
            raise UnavailableError(f"{url} can't be read: {error}") from error

    def _get_login_account(self, url: ImapUrl) -> ImapAccount:
        return url.account._replace(user=self.master_user or url.account.user)

    def _examine_folder(self, connection: IMAPClient, url: ImapUrl, role: Role) -> ImapFolder:
        try:
            status = connection.select_folder(url.folder_name, readonly=True)
        except IMAPClientError as error:
            raise NotFoundError(f"{url} can't be opened: {error}") from error
        # Not SEARCH: its response is one line, and imaplib limits the length of a line.
        response = connection.fetch("1:*", ["FLAGS"]) if status[b"EXISTS"] else {}
        uids = sorted(
            uid
            for uid, items in response.items()
            if is_trainable(
                role, "".join(_MAILDIR_FLAGS.get(flag.lower(), "") for flag in items[b"FLAGS"])
            )
        )
        return ImapFolder(self, url, role, status[b"UIDVALIDITY"], tuple(uids))


def _list_roles(connection: IMAPClient) -> dict[str, Role]:
    """Return the role of each selectable folder that is not shared or another user's."""
    foreign_prefixes: tuple[str, ...] = ()
    if connection.has_capability("NAMESPACE"):
        _, other_users, shared = connection.namespace()
        foreign_prefixes = tuple(
            prefix for prefix, _ in (*(other_users or ()), *(shared or ())) if prefix
        )
    listing = connection.list_folders()
    flags_by_name = {name: {flag.lower() for flag in flags} for flags, _, name in listing}
    return {
        name: _get_folder_role(name, (delimiter or b"/").decode(), flags_by_name)
        for _, delimiter, name in listing
        if not flags_by_name[name] & _UNSELECTABLE_FLAGS
        and not (name + (delimiter or b"").decode()).startswith(foreign_prefixes)
    }


def _get_folder_role(name: str, delimiter: str, flags_by_name: Mapping[str, set[bytes]]) -> Role:
    """Return the role of `name`. At each level, a special-use flag overrides the level's name."""
    levels = name.split(delimiter)
    effective_levels: list[str] = []
    for depth, level in enumerate(levels, 1):
        flags = flags_by_name.get(delimiter.join(levels[:depth]), set())
        flag = next((flag for flag in _FOLDER_NAMES_BY_FLAG if flag in flags), None)
        if flag:
            effective_levels = [_FOLDER_NAMES_BY_FLAG[flag]]
        else:
            effective_levels.append(level)
    return get_path_role(effective_levels)
