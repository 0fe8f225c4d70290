import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.training.dataset import select_effective_events
from tests.support.mail import make_ham, make_spam
from tests.support.training import add_spam_headers, generate_messages, submit_messages


def submit_correction(store, message, label, submitter="sales"):
    return store.samples.submit_correction(message, label, submitter=submitter, source="confirm")


def test_duplicate_from_another_mailbox_changes_nothing(store):
    assert submit_correction(store, make_spam(), "spam") == "learned"
    totals = store.samples.get_totals()
    copy = b"Delivered-To: other@example.org\nReceived: by mx2\n" + make_spam().replace(
        b"\r\n", b"\n"
    )
    assert submit_correction(store, add_spam_headers(copy), "spam") == "known"
    assert store.samples.get_totals() == totals
    assert [content for _, content in store.samples.iter_accepted_samples()] == [make_spam()]


def test_fingerprint_distinguishes_messages_with_same_message_id(store):
    submit_correction(store, make_ham(), "ham")
    assert submit_correction(store, make_ham() + b"Buy now.\r\n", "spam") == "learned"
    message_id = TrainingSample.from_content(make_ham(), "ham", "").message.message_id
    assert [event.label for event in store.samples.find_events_by_message_id(message_id[1:-1])] == [
        "spam",
        "ham",
    ]


def test_new_label_replaces_old_unless_import_contradicts_correction(store):
    submit_messages(store, [make_ham()], "spam")
    assert submit_messages(store, [make_ham()], "ham") == {"relabelled": 1}
    assert submit_correction(store, make_ham(), "spam") == "relabelled"
    assert submit_messages(store, [make_ham()], "ham") == {"outranked": 1}
    assert store.samples.count_samples() == {"ham": 0, "spam": 1}
    assert store.samples.undo_events(submitter="sales") == 1
    assert store.samples.count_samples() == {"ham": 1, "spam": 0}


def test_sample_stays_effective_until_every_submitter_is_undone(store):
    submit_correction(store, make_spam(), "spam", submitter="sales")
    submit_correction(store, make_spam(), "spam", submitter="office")
    store.samples.undo_events(submitter="sales")
    assert [event.submitter for event, _ in store.samples.iter_accepted_samples()] == ["office"]
    store.samples.undo_events(submitter="office")
    assert store.samples.count_samples()["spam"] == 0
    assert store.samples.accept_events(submitter="sales", states=["undone"]) == 1
    assert store.samples.count_samples()["spam"] == 1


def test_forget_deletes_content_and_blocks_rescans_but_not_corrections(store):
    submit_messages(store, [make_spam()], "spam", source="init")
    (event,) = store.samples.list_events()
    assert store.samples.forget_samples(ids=[event.id]) == 1
    assert store.samples.content.read_messages([event.fingerprint]) == {}
    assert store.samples.list_events()[0].subject == ""
    for source in ("init", "watched"):
        assert submit_messages(store, [make_spam()], "spam", source=source) == {"forgotten": 1}
    assert submit_correction(store, make_spam(), "spam") == "learned"
    assert [content for _, content in store.samples.iter_accepted_samples()] == [make_spam()]


def test_submission_skips_digests_and_scanned_flagged_messages(store):
    messages = [add_spam_headers(make_spam(1)), add_spam_headers(make_spam(2), version="4.0.1")]
    assert submit_messages(store, messages, "spam", source="init") == {"flagged": 1, "learned": 1}
    assert submit_messages(store, [b"X-Nbmilter-Digest: yes\r\n" + make_ham()], "spam") == {
        "digest": 1
    }
    assert store.samples.count_samples() == {"ham": 0, "spam": 1}


def test_list_events_paginates_and_sanitizes_text(store):
    submit_messages(store, generate_messages("ham", 5), "ham")
    submit_correction(store, b"Subject: a\0b\x1b[2J\xff\r\n\r\nText", "spam", submitter="x\0'; --")
    first = store.samples.list_events(limit=4)
    rest = store.samples.list_events(before_id=first[-1].id)
    assert len({event.id for event in first + rest}) == len(first + rest) == 6
    assert first[0].subject.isprintable() and first[0].submitter == "x '; --"
    assert store.samples.count_corrections_since(time.time() - 60) == 1
    assert (
        store.samples.list_events(submitter="\0\udcff")
        == store.samples.find_events_by_message_id("\0")
        == []
    )


def test_expiry_evicts_imports_first_and_keeps_min_count(store):
    submit_correction(store, make_ham(), "ham")
    submit_messages(store, generate_messages("ham", 10), "ham")
    submit_messages(store, generate_messages("spam", 2), "spam")
    assert store.samples.expire_samples(max_count=6, min_count=3, submitted_before=0) == 5
    kept = [
        content for event, content in store.samples.iter_accepted_samples() if event.label == "ham"
    ]
    assert kept == [make_ham(), *generate_messages("ham", 5, start=5)]
    store.samples.expire_samples(max_count=6, min_count=3, submitted_before=time.time() + 1)
    assert store.samples.count_samples() == {"ham": 3, "spam": 2}
    assert submit_messages(store, [make_ham(0)], "ham", source="watched") == {"forgotten": 1}


def test_totals_and_states_stay_consistent_with_concurrent_writers(store):
    def run_random_operations(seed):
        rng = random.Random(seed)
        for _ in range(25):
            submitter, label = rng.choice("abc"), rng.choice(["ham", "spam"])
            messages = [make_ham(rng.randrange(8)) for _ in range(3)]
            source = rng.choice(["train", "init", "feedback", "watched"])
            is_correction = rng.random() < 0.5
            submit_messages(
                store,
                messages,
                label,
                submitter=submitter,
                source=source,
                is_correction=is_correction,
            )
            event_ids = [rng.randrange(1, 150) for _ in range(10)]
            if (draw := rng.random()) < 0.3:
                store.samples.undo_events(ids=event_ids)
            elif draw < 0.5:
                store.validation.mark_events_waiting(event_ids, "a reason")
            elif draw < 0.9:
                store.samples.accept_events(submitter=submitter, states=["pending", "waiting"])
            else:
                store.samples.forget_samples(ids=event_ids[:1])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_random_operations, range(3)))
    all_events = store.samples.list_events(limit=1000)
    totals = store.samples.get_totals()
    for name, count in Counter(f"{event.state} {event.label}" for event in all_events).items():
        assert totals[name] == count
    accepted = {event.id for event, _ in store.samples.iter_accepted_samples()}
    assert len(accepted) == sum(store.samples.count_samples().values()) > 0
    assert accepted == {
        event.id for event in select_effective_events(store.validation.list_active_events())
    }


def test_expiry_skips_message_with_waiting_correction(store):
    submit_messages(store, generate_messages("ham", 3), "ham")
    store.samples.submit_correction(make_ham(0), "spam", submitter="sales", source="dovecot")
    store.validation.mark_events_waiting(
        [event.id for event in store.samples.list_events(submitter="sales")], "a reason"
    )
    assert store.samples.expire_samples(max_count=1, min_count=1, submitted_before=0) == 1
    assert store.samples.accept_events(submitter="sales") == 1
    assert store.samples.count_samples() == {"ham": 1, "spam": 1}


def test_forged_digest_header_does_not_prevent_training(store):
    digest_header = b"X-Nbmilter-Digest: 1\r\n"
    assert (
        submit_correction(store, digest_header + make_ham(1), "spam") == "learned"
    )  # From the quarantine.
    seen_in_shadow_mode = b"X-Nbmilter-Status: No, score=1.0\r\n" + digest_header + make_ham(2)
    assert submit_messages(store, [seen_in_shadow_mode], "spam") == {"learned": 1}
