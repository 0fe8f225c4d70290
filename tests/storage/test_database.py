import psycopg
import pytest

from nbmilter.config.root import Settings
from nbmilter.errors import UserError
from nbmilter.storage import open_store


@pytest.mark.parametrize("password", ["hunter%two", "my hunter%", "my@hunter", "my/hunter"])
def test_invalid_url_error_omits_the_password(tmp_path, monkeypatch, password):
    monkeypatch.setattr(
        psycopg, "connect", lambda **options: pytest.fail(f"connected to {options}")
    )
    url = f"postgresql://nbmilter:{password}@127.0.0.1:1/nbmilter"
    with pytest.raises(UserError, match="percent-encode") as error_info:
        open_store(Settings(state_dir=tmp_path, store=url))
    assert "hunter" not in str(error_info.value)


def test_non_unicode_database_is_refused(tmp_path, postgresql):
    url = postgresql.create_database()
    with psycopg.connect(url, autocommit=True) as connection:
        name = f"{connection.info.dbname}_latin"
        connection.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING LATIN1 LOCALE 'C'")
    with pytest.raises(UserError, match="encoding is LATIN1"):
        open_store(Settings(state_dir=tmp_path, store=f"{url}_latin"))
