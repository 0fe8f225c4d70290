"""`init`."""

from nbmilter.storage import open_store
from tests.support.mail import make_ham, make_spam
from tests.support.training import (
    add_spam_headers,
    build_mbox,
    generate_messages,
    make_maildir,
)


def test_init_selects_folders_without_modifying_them(site, run_command, tmp_path):
    root = tmp_path / "vmail"
    sales = make_maildir(root / "example.org/sales/Maildir", generate_messages("ham", 20))
    make_maildir(sales, generate_messages("spam", 3, 900), flags="")  # Unread.
    make_maildir(sales, generate_messages("spam", 3, 910), flags="ST")  # Deleted.
    make_maildir(sales / ".Sent", generate_messages("ham", 5, 100))
    make_maildir(sales / ".Archive.2025", generate_messages("ham", 4, 200), flags="")
    make_maildir(
        sales / ".Junk", [*generate_messages("spam", 20), add_spam_headers(make_ham(300))], flags=""
    )
    make_maildir(sales / ".&BCEEPwQwBDw-", generate_messages("spam", 3, 100))  # Russian for spam.
    for name in (
        ".Trash",
        ".Trash.Junk",
        ".Drafts",
        ".Entw&APw-rfe",
        ".Junk.Keep",
        ".Slettet post",
    ):
        make_maildir(sales / name, [make_spam(950)])
    make_maildir(sales / ".Customers", generate_messages("ham", 2, 500))
    make_maildir(sales / ".Customers", [make_spam(940)], flags="")
    (home := root / "office" / "mail").mkdir(parents=True)
    (home / "Courrier indésirable").write_bytes(build_mbox(generate_messages("spam", 7, 200)))
    (home / "Invoices").write_bytes(build_mbox([b"Status: RO\n" + make_ham(600)]))
    (home / "Trash").write_bytes(build_mbox([make_spam(960)]))
    (root / "desk").write_bytes(
        build_mbox([b"Status: RO\n" + make_ham(400), b"Status: O\n" + make_spam(970)])
    )
    before = {path: path.stat().st_ctime_ns for path in root.rglob("*")}

    table = [line.split() for line in run_command("init", root, "--dry-run").splitlines()[1:4]]
    assert table == [
        ["desk", "1", "0", "0", "0", "0"],
        ["office", "0", "0", "0", "1", "7"],
        ["sales@example.org", "20", "5", "4", "2", "24"],
    ]
    assert "--yes" in run_command("init", root, exit_code=1)
    assert "Own folders: Invoices." in run_command("init", root, "--dry-run", "--exclude", "cust*")
    assert not site.state_dir.exists()
    output = run_command("init", root, "--yes")
    assert "63 new, 1 skipped as flagged" in output
    assert "New senders: " in output and "Next: `nbmilter setup`" in output
    store = open_store(site.settings)
    assert store.samples.count_samples() == {"ham": 33, "spam": 30}
    assert sum(event.is_sent for event in store.samples.list_events(limit=99)) == 5
    assert run_command("init", sales, "-y", "--json")["taught"] == {"known": 54, "flagged": 1}
    assert len(store.samples.list_events(limit=99)) == 63
    assert {path: path.stat().st_ctime_ns for path in root.rglob("*")} == before
    assert "no mail to train on" in run_command("init", sales / ".Trash", exit_code=1)


def test_init_divides_max_lessons_among_newest_of_each_folder(site, run_command, tmp_path):
    site.configure(learning={"max_lessons": 30})
    make_maildir(tmp_path / "mail/large", generate_messages("ham", 60))
    make_maildir(tmp_path / "mail/small", generate_messages("ham", 5, 100))
    run_command("init", "--yes", tmp_path / "mail")
    contents = {content for _, content in open_store(site.settings).samples.iter_accepted_samples()}
    assert contents == {*generate_messages("ham", 25, 35), *generate_messages("ham", 5, 100)}


def test_init_fails_for_an_encrypted_file_and_imports_the_others(site, run_command, tmp_path):
    make_maildir(tmp_path / "mail/ann", [make_ham(), b"CRYPTED\x03\x07\x02", make_ham(2)])
    assert "mail_crypt" in run_command("init", "--yes", tmp_path / "mail", exit_code=1)
    assert open_store(site.settings).samples.count_samples()["ham"] == 2


def test_init_warns_of_an_unknown_subject_tag(run_command, tmp_path):
    messages = [b"From: a@host%d.test\nSubject: [UCE %d] Hi\n\nBuy" % (n, n) for n in range(12)]
    make_maildir(tmp_path / "mail/ann/.Junk", messages)
    make_maildir(tmp_path / "mail/ann")
    output = run_command("init", "--yes", tmp_path / "mail")
    assert '12 of the newest 12 spam lessons have the subject prefix "[UCE 0]"' in output
