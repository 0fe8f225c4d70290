"""Settings of the spamd listener, and the subject tag."""

from typing import Annotated, Self

from nbmilter.config.values import Duration, Network, Section, SocketAddress, describe_setting
lazy from nbmilter.mail.former_filters import is_subject_tag

_MAX_TAG_CHARACTERS = 40


class SubjectTag(str):
    """A prefix for the subject of spam. Only a form that training removes again is valid."""

    def __new__(cls, text: str) -> Self:
        tag = text.strip()
        is_short_ascii = len(tag) <= _MAX_TAG_CHARACTERS and tag.isascii() and tag.isprintable()
        if not is_short_ascii or not is_subject_tag(tag):
            raise ValueError(
                "write a tag that training recognizes and removes, in quotes, such as "
                '"[SPAM]", "***SPAM***", "[Junk]" or "{Possible spam}"'
            )
        return super().__new__(cls, tag)


class SpamdSettings(Section, frozen=True):
    listen: Annotated[
        SocketAddress,
        describe_setting("The address for spamc and Exim: HOST:PORT or unix:/PATH."),
    ] = SocketAddress("127.0.0.1:783")
    trusted_clients: Annotated[
        tuple[Network, ...],
        describe_setting("The hosts that may connect to the spamd listener over TCP."),
    ] = (Network("127.0.0.0/8"), Network("::1"))
    allow_tell: Annotated[
        bool,
        describe_setting(
            "Whether clients may train with TELL (`spamc -L`), under any user name that they give."
        ),
    ] = False
    timeout: Annotated[
        Duration,
        describe_setting(
            "The time limit for receiving a spamd request, and for sending its reply."
        ),
    ] = Duration("60s")
