"""Settings of correspondents, and of the listener that observes the submission port."""

from typing import Annotated

from nbmilter.config.values import Lifetime, Network, Section, SocketAddress, describe_setting


class CorrespondentSettings(Section, frozen=True):
    enabled: Annotated[
        bool,
        describe_setting(
            "Record whom each user writes to, and deliver replies and authenticated mail from "
            "those addresses to that user."
        ),
    ] = True
    max_age: Annotated[
        Lifetime,
        describe_setting("How long an address stays a correspondent after the last message to it."),
    ] = Lifetime("365d")
    reply_max_age: Annotated[
        Lifetime, describe_setting("How long replies to an outgoing message are recognized.")
    ] = Lifetime("90d")
    learn_replies: Annotated[
        bool, describe_setting("Submit a limited number of replies as ham samples.")
    ] = True


class SubmissionSettings(Section, frozen=True):
    listen: Annotated[
        SocketAddress,
        describe_setting("The address of the submission milter: HOST:PORT or unix:/PATH."),
    ] = SocketAddress("127.0.0.1:8895")
    trusted_clients: Annotated[
        tuple[Network, ...],
        describe_setting("The Postfix hosts that may connect to the submission milter over TCP."),
    ] = (Network("127.0.0.0/8"), Network("::1"))
