"""Stores and backups of every released format open completely. Never edit a frozen directory."""

import json
from contextlib import closing

import pytest
from msgspec.structs import replace

from nbmilter.config.root import Settings
from nbmilter.errors import UserError
from nbmilter.storage import open_store
from nbmilter.storage.backup.records import dump_store, is_in_use, load_records
from nbmilter.storage.migrations import FORMAT_VERSION
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.training.trainer import refit_model
from tests.formats.freeze import read_contents
from tests.support.formats import FORMATS_DIRECTORY, install_frozen_store, restore_frozen_backup
from tests.support.mail import make_spam
from tests.support.training import quarantine_content, submit_messages

# Keys of contents.json whose struct field has a new name.
RENAMED_FIELDS = {"held_at": "quarantined_at", "door": "listener"}

for_each_version = pytest.mark.parametrize(
    "version", sorted(int(path.name) for path in FORMATS_DIRECTORY.glob("[0-9]*"))
)


def assert_has_frozen_contents(store, version):
    """Each sample must have today's fingerprint, or a correction would not replace its label."""
    text = (FORMATS_DIRECTORY / str(version) / "contents.json").read_text()
    for old_name, new_name in RENAMED_FIELDS.items():
        text = text.replace(f'"{old_name}":', f'"{new_name}":')
    for old_fingerprint, content in json.loads(text)["lesson messages"].items():
        sample = TrainingSample.from_content(content.encode("latin-1"), "ham", "")
        text = text.replace(old_fingerprint, sample.fingerprint)
    expected, actual = json.loads(text), read_contents(store)
    for section in ("teachings", "held", "journal"):  # A later format may add fields to these.
        actual[section] = [
            {key: record[key] for key in expected[section][0]} for record in actual[section]
        ]
    for record in actual["held"]:  # A later format added this key to the envelope.
        assert record["envelope"].pop("check_results") is None
    assert actual == expected


@for_each_version
def test_frozen_store_is_migrated_completely_and_is_writable(version, store_settings):
    install_frozen_store(store_settings, version)
    with closing(open_store(store_settings)) as store:
        assert_has_frozen_contents(store, version)
        content = make_spam(9000)
        assert submit_messages(store, [content], "spam") == {"learned": 1}
        assert store.quarantine.read_content(quarantine_content(store, content)) == content


@for_each_version
def test_frozen_backup_is_restored_completely(version, store):
    restore_frozen_backup(store, version)
    assert_has_frozen_contents(store, version)


@for_each_version
def test_cached_features_change_only_with_the_feature_version(version, tmp_path):
    def read_features_after_refit(settings, store):
        refit_model(settings, store)
        fingerprints = [event.fingerprint for event in store.validation.list_active_events()]
        return dict(store.samples.content.iter_cached_features(fingerprints, None))

    migrated, restored = (Settings(state_dir=tmp_path / name) for name in ("migrated", "restored"))
    install_frozen_store(migrated, version)
    with closing(open_store(restored)) as store:
        restore_frozen_backup(store, version)  # A backup has no cached features.
        expected = read_features_after_refit(restored, store)
    with closing(open_store(migrated)) as store:
        assert read_features_after_refit(migrated, store) == expected != {}


def test_newer_store_is_refused_and_unchanged(store_settings, store):
    store.key_values.set("format_version", FORMAT_VERSION + 1)
    with pytest.raises(UserError, match=f"has format {FORMAT_VERSION + 1}.*Install the newer"):
        open_store(store_settings)
    assert store.key_values.get("format_version") == FORMAT_VERSION + 1


def test_newer_backup_is_refused(store, tmp_path):
    with closing(open_store(Settings(state_dir=tmp_path / "source"))) as source_store:
        quarantine_content(source_store, make_spam())
        header, *records = dump_store(source_store)
    assert header.store_format == FORMAT_VERSION  # Older releases refuse it by this field.
    with pytest.raises(UserError, match="Restore it with the nbmilter that made it"):
        load_records(store, [replace(header, store_format=FORMAT_VERSION + 1), *records])
    assert not is_in_use(store)
