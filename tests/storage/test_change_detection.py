import shutil
from contextlib import closing

from nbmilter.auth.api_keys import create_api_key, find_api_key, revoke_api_key
from nbmilter.config.root import Settings
from nbmilter.storage import open_store


def test_token_changes_with_each_commit_of_any_connection(store, store_settings):
    read_token = store.database.change_detector.read_token
    with closing(open_store(store_settings)) as other_store:
        for value, writer in enumerate((store, other_store)):
            token = read_token()
            store.key_values.get("name")
            assert (read_token() == token) is not store.database.is_shared
            writer.key_values.set("name", value)
            assert read_token() != token


def test_token_changes_when_the_file_is_replaced_or_missing(tmp_path):
    with closing(open_store(Settings(state_dir=tmp_path))) as store:
        read_token, path = store.database.change_detector.read_token, store.database.sqlite_path
        token = read_token()
        shutil.copy(path, tmp_path / "copy").replace(path)
        assert read_token() != token
        path.unlink()
        assert read_token() != read_token()
        assert not path.exists()


def test_key_that_another_process_revokes_is_refused_at_once(store, store_settings):
    key, secret = create_api_key(store, "panel", [], [], "root")
    assert find_api_key(store, secret) == find_api_key(store, secret) == key
    with closing(open_store(store_settings)) as other_store:
        revoke_api_key(other_store, "panel")
    assert find_api_key(store, secret) is None
