import pytest

from nbmilter.auth.principal import Principal


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("Sales@Example.org", True),
        ("jobs@example.net", True),
        ("office@example.net", False),
        ("sales@sub.example.org", False),
        ("sales@myexample.org", False),
        ('"a@example.org"@example.com', False),
        ("example.org", False),
    ],
)
def test_limited_principal_accesses_only_its_recipients_and_domains(address, expected):
    principal = Principal(
        name="key", recipients=frozenset({"jobs@example.net"}), domains=frozenset({"example.org"})
    )
    assert principal.can_access_recipient(address) == expected


def test_principal_without_a_scope_has_no_access():
    assert not Principal(name="key").can_access_recipient("sales@example.org")
