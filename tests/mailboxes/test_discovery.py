import pytest

from nbmilter.mailboxes.discovery import find_folders
from tests.support.mail import make_ham
from tests.support.training import build_mbox, make_maildir

# Path (a Maildir if it ends in /) -> owner and role.
LAYOUTS = {
    "Maildir++ in homes": {
        "sales/Maildir/": "sales inbox",
        "sales/Maildir/.INBOX.Spam/": "sales junk",
        "sales/Maildir/.Sent Items/": "sales sent",
        "sales/Maildir/.Archive.Trash/": "sales never",
        "sales/Maildir/.Archive.Spam.Old/": "sales other",
    },
    "users with the names of folders": {
        "example.org/archive/Maildir/": "archive@example.org inbox",
        "example.org/spam/Maildir/.Sent/": "spam@example.org sent",
    },
    "bare Maildirs with nested folders": {
        "example.org/sales/": "sales@example.org inbox",
        "example.org/sales/Quarantine/": "sales@example.org other",
        "example.org/sales/Junk/": "sales@example.org junk",
        "example.org/office/": "office@example.org inbox",
    },
    "a spool": {"sales": "sales inbox", "office": "office inbox"},
    "one person's mboxes": {"Inbox": "root inbox", "Sent": "root sent", "caught": "root other"},
    "Apple Mail": {"Junk.mbox/mbox": "root junk", "INBOX.mbox/mbox": "root inbox"},
    "Thunderbird": {"desk/Sent": "desk sent", "desk/Archives.sbd/2025": "desk archive"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_folder_owner_and_role_are_derived_from_path(tmp_path, layout):
    root = tmp_path / "root"
    for name in LAYOUTS[layout]:
        if name.endswith("/"):
            make_maildir(root / name)
        else:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(build_mbox([make_ham()]))
    actual = {
        folder.path: f"{folder.owner} {folder.role}" for folder in find_folders(root, pytest.fail)
    }
    assert actual == {root / name: expected for name, expected in LAYOUTS[layout].items()}


def test_dovecot_user_root_is_not_mistaken_for_folder(tmp_path):
    roles = {"archive": "inbox", "inbox": "inbox", "sales": "inbox", "spam": "other"}
    for user in roles:
        (make_maildir(tmp_path / "example.org" / user) / "dovecot-uidvalidity").touch()
    make_maildir(tmp_path / "example.org/sales/.Junk")
    actual = {(folder.owner, folder.role) for folder in find_folders(tmp_path, pytest.fail)}
    expected = {(f"{user}@example.org", role) for user, role in roles.items()}
    assert actual == expected | {("sales@example.org", "junk")}
    (only_folder,) = find_folders(tmp_path / "example.org/archive", pytest.fail)
    assert (only_folder.owner, only_folder.role) == ("archive@example.org", "inbox")
