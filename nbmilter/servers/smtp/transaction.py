"""One SMTP transaction, forwarded to Postfix from MAIL FROM to the end of DATA."""

from collections.abc import Iterator
from contextlib import suppress

from nbmilter import metrics
from nbmilter.delivery.routes import Route, XforwardRoute
from nbmilter.delivery.smtp_client import DisconnectedBeforeDataError, Upstream, UpstreamError
from nbmilter.filtering.filter_job import OVER_SIZE_LIMIT_REASON, FilterJob
from nbmilter.filtering.policy import Delivery
from nbmilter.mail.envelope import EnvelopeAddress
from nbmilter.mail.header_rewriting import Header, rewrite_headers
from nbmilter.mail.spool import Spool
from nbmilter.protocol import smtp_replies as replies
from nbmilter.protocol.smtp_replies import Reply


class Transaction:
    def __init__(
        self,
        job: FilterJob,
        route: Route,
        *,
        xforward: dict[str, str] | None = None,
        received_header: Header | None = None,
    ) -> None:
        self.job = job
        self.envelope = job.envelope
        self._route = route
        self._xforward = xforward
        self._received_header = received_header
        self._upstream: Upstream | None = None
        self._was_deferred = False

    async def send_mail_command(self) -> Reply:
        size = self.envelope.sender.get_parameter("SIZE") or ""
        limit = self.job.size_limit
        if limit and size.isascii() and size.isdigit() and int(size[:30]) > limit:
            self.job.record_failure(replies.TOO_LARGE, OVER_SIZE_LIMIT_REASON)
            return replies.TOO_LARGE
        return await self._forward_sender()

    async def _forward_sender(self) -> Reply:
        try:
            self._upstream, reply = await self._route.begin_transaction(
                self.envelope, self._xforward
            )
        except UpstreamError as error:
            return self._record_deferral(error)
        return reply

    async def add_recipient(self, recipient: EnvelopeAddress) -> Reply:
        """Forward RCPT TO immediately: after DATA, there is only one reply for all recipients."""
        try:
            reply = await self._forward_recipient(recipient)
        except UpstreamError as error:
            reply = self._record_deferral(error)
        if reply.ok:
            self.envelope.recipients.append(recipient)
            self.job.start_checks()
        self._was_deferred |= 400 <= reply.code < 500
        return reply

    async def _forward_recipient(self, recipient: EnvelopeAddress) -> Reply:
        assert self._upstream
        return await self._upstream.send_command(f"RCPT TO:{recipient.as_sent}")

    async def _send_content(self, upstream: Upstream, delivery: Delivery) -> Reply:
        return await upstream.send_message(self._rewrite_content(delivery))

    def get_no_recipients_reply(self) -> Reply:
        return replies.UPSTREAM_ERROR if self._was_deferred else replies.NO_RECIPIENTS

    async def filter_message(self, spool: Spool) -> Reply:
        """Filter and deliver the content of `spool`, and return the reply for the client."""
        job = self.job
        try:
            for delivery in await job.prepare(spool):
                job.record_reply(delivery, await self._send_delivery(delivery))
            return await job.commit()
        except Exception as error:
            return await job.roll_back(error)

    def _rewrite_content(self, delivery: Delivery) -> Iterator[bytes]:
        job, headers = self.job, delivery.headers
        if self._received_header:
            headers = (*headers, self._received_header)
        return rewrite_headers(
            job.content,
            headers,
            strip=delivery.strip_headers,
            authserv_id=job.authserv_id,
            subject_tag=job.get_subject_tag(delivery),
        )

    async def _send_delivery(self, delivery: Delivery) -> Reply:
        recipients, reply = delivery.recipients, None
        # A new transaction is needed after an upstream idle timeout, or to omit a recipient.
        is_whole_envelope = len(recipients) == len(self.envelope.recipients)
        if self._upstream and self._upstream.is_usable and is_whole_envelope:
            with suppress(DisconnectedBeforeDataError):
                reply = await self._send_content(self._upstream, delivery)
        if reply is None:
            self.close()
            self._upstream = await self._route.replay_envelope(
                self.envelope, recipients, self._xforward
            )
            reply = await self._send_content(self._upstream, delivery)
        if reply.ok:
            assert self._upstream
            self._route.release_connection(self._upstream)
            self._upstream = None
        elif reply.code == 552 and not self.job.listener.may_refuse:
            # Postfix accepted the original size, so the added headers would cause the bounce.
            raise UpstreamError(
                f"added headers exceed message_size_limit (see postfix-config): {reply}"
            )
        return reply

    def close(self) -> None:
        if self._upstream:
            self._upstream.quit()
            self._upstream = None

    def _record_deferral(self, error: UpstreamError) -> Reply:
        if not self._was_deferred:
            metrics.ERRORS.add("upstream")
            self.job.record_failure(replies.UPSTREAM_ERROR, str(error))
        return replies.UPSTREAM_ERROR


class BeforeQueueTransaction(Transaction):
    """A transaction from `smtpd_proxy_filter`, with two upstream round trips instead of four.

    Postfix connects to its proxy filter only at the first RCPT, and gives its client a refusal of
    MAIL as the reply to that RCPT. So the sender is forwarded together with that recipient.
    """

    _route: XforwardRoute

    async def _forward_sender(self) -> Reply:
        return replies.SENDER_OK

    async def _forward_recipient(self, recipient: EnvelopeAddress) -> Reply:
        if self._upstream:
            return await super()._forward_recipient(recipient)
        self._upstream, (sender_reply, recipient_reply) = await self._route.send_envelope(
            self.envelope, self._xforward, recipient
        )
        if sender_reply.ok:
            return recipient_reply
        self.close()
        return sender_reply

    async def _send_content(self, upstream: Upstream, delivery: Delivery) -> Reply:
        if "CHUNKING" in upstream.extensions and isinstance(self.job.content, bytes):
            return await upstream.send_last_chunk(b"".join(self._rewrite_content(delivery)))
        return await super()._send_content(upstream, delivery)
