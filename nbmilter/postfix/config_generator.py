"""Generates the main.cf and master.cf lines that connect Postfix to nbmilter's listeners."""

from dataclasses import dataclass, field

from nbmilter.config.listeners import MilterSettings, ProxySettings
from nbmilter.config.postfix_syntax import split_list
from nbmilter.config.root import Settings
from nbmilter.config.values import Address, SocketAddress
from nbmilter.delivery.routes import REINJECTION_DAEMON_NAME
from nbmilter.errors import InvalidInputError
from nbmilter.mail.header_rewriting import MAX_ADDED_HEADER_BYTES
from nbmilter.postfix.listeners import format_endpoint, has_endpoint
from nbmilter.postfix.report_addresses import build_report_options, format_report_lines
from nbmilter.postfix.submission import SubmissionService, get_submission_milter_address

DEFAULT_MESSAGE_SIZE_LIMIT = 10_240_000
_QUEUE_DIRECTORY = "/var/spool/postfix/"
CLEANUP_SERVICE = "nbmilter-cleanup"


def format_milter_socket(path: str) -> str:
    # A chrooted smtpd finds only paths that are relative to the queue directory.
    return f"unix:{path.removeprefix(_QUEUE_DIRECTORY)}"


def format_option(name: str, value: str) -> str:
    """Return the argument of a master.cf `-o`."""
    return f"{{ {name} = {value} }}" if " " in value else f"{name}={value}"


def find_later_milters(milter: MilterSettings, smtpd_milters: str) -> list[str]:
    """Return the entries of `smtpd_milters` that follow nbmilter's."""
    entries = split_list(smtpd_milters)
    for index, entry in enumerate(entries):
        if has_endpoint(entry, format_endpoint(milter.listen)):
            return entries[index + 1 :]
    return []


@dataclass
class PostfixConfig:
    smtp_service: str  # The name in master.cf of the listener for mail from outside.
    message_size_limit: int
    nbmilter_address: str | None = None  # As seen from a Postfix on another host.
    chroot: str = "n"  # The column in master.cf.
    smtpd_milters: str = ""  # The current value in main.cf.
    submission_services: list[SubmissionService] = field(default_factory=list)
    report_parameters: dict[str, str] = field(default_factory=dict)  # Their current values.
    main_cf: list[str] = field(default_factory=list)
    master_cf: list[str] = field(default_factory=list)
    # The entries of `master_cf`, each as its line and its options.
    services: list[tuple[str, dict[str, str]]] = field(default_factory=list)

    def render(self, settings: Settings) -> str:
        if settings.milter:
            self._add_milter(settings.milter)
        if proxy := settings.effective_proxy:
            if proxy.placement == "front":
                self._add_front(proxy)
            elif proxy.placement == "after-queue":
                self._add_after_queue(proxy)
            else:
                self._add_before_queue(proxy)
        if address := get_submission_milter_address(settings):
            self._add_submission(address, settings)
        self.main_cf += format_report_lines(settings, self.report_parameters)
        files = (("main.cf", self.main_cf), ("master.cf", self.master_cf))
        return "\n".join(
            "".join(f"{line}\n" for line in (f"# {name}", *lines)) for name, lines in files if lines
        )

    def _add_milter(self, milter: MilterSettings) -> None:
        socket = self.format_milter_address(milter.listen)
        self.main_cf += ["# If it is set already, add to its end.", f"smtpd_milters = {socket}"]
        self.master_cf += [
            "# This replaces the `cleanup unix` line; keep any -o options of yours. It makes room",
            "# for nbmilter's headers. smtpd and sendmail still enforce message_size_limit.",
        ]
        self._add_service(f"cleanup unix n - {self.chroot} - 0 cleanup", message_size_limit="0")
        self.master_cf += [
            "# Where nbmilter hands mail back. Its milter refuses all other mail on this listener.",
            f"# If the `{self.smtp_service} inet` line sets a content_filter, set it here too.",
        ]
        self._add_service(
            f"{milter.reinjection_address} inet n - {self.chroot} - - smtpd",
            # XCLIENT is safe only while these keep the milter in the path of every message.
            smtpd_milters=",".join([socket, *find_later_milters(milter, self.smtpd_milters)]),
            smtpd_milter_maps="",
            milter_protocol="6",
            milter_default_action="tempfail",
            milter_macro_daemon_name=REINJECTION_DAEMON_NAME,
            smtpd_proxy_filter="",
            smtpd_authorized_xclient_hosts=self._get_source_network(milter.reinjection_address),
            smtpd_client_event_limit_exceptions="static:all",
            smtpd_upstream_proxy_protocol="",
            smtpd_discard_ehlo_keywords="",
            smtpd_discard_ehlo_keyword_address_maps="",
            smtpd_tls_security_level="none",
            local_header_rewrite_clients="",
            message_size_limit="0",
        )

    def _add_submission(self, address: SocketAddress, settings: Settings) -> None:
        # Unlike the submission listener, the milter may need time to scan and reinject.
        content_timeout = "120s" if settings.milter else "15s"
        own_entry = (
            f"{{ {self.format_milter_address(address)}, default_action=accept, protocol=6, "
            f"connect_timeout=5s, command_timeout=5s, content_timeout={content_timeout} }}"
        )
        endpoint = format_endpoint(address)

        def format_milters(current_milters: str) -> str:
            entries = [
                own_entry if has_endpoint(entry, endpoint) else entry
                for entry in split_list(current_milters)
            ]
            return ", ".join(dict.fromkeys([*entries, own_entry]))

        def build_options(current_milters: str, current_options: dict[str, str]) -> dict[str, str]:
            options = current_options | {"smtpd_milters": format_milters(current_milters)}
            if settings.report_addresses.labels_by_address:
                options |= build_report_options(self.format_milter_address(address), options)
            return options

        self.master_cf.append(
            "# nbmilter records whom users write to. Their mail is still sent while it is down."
        )
        if self.nbmilter_address and not address.path and address.is_loopback:
            self.master_cf.append(
                f"# Postfix can't reach {address}: set `submission.listen` and `trusted_clients`."
            )
        for service in self.submission_services:
            self.master_cf.append(
                f"# This replaces the `{service.name} inet` line; keep any -o options of yours."
            )
            self._add_service(
                service.line or f"{service.name} inet n - {self.chroot} - - smtpd",
                **build_options(service.smtpd_milters, service.options),
            )
        if not self.submission_services:
            self.master_cf += [
                "# If you have a submission service (port 587 or 465), add this option to it:",
                *(
                    f"#  -o {format_option(name, value)}"
                    for name, value in build_options(self.smtpd_milters, {}).items()
                ),
            ]

    def _add_before_queue(self, proxy: ProxySettings) -> None:
        self._add_public_listener(smtpd_proxy_filter=self._get_connect_address(proxy.listen))
        # Not receive_override_options: a content_filter that follows relies on its own value.
        self._add_reinjection(
            proxy, smtpd_reject_unlisted_recipient="no", smtpd_milters="", smtpd_milter_maps=""
        )

    def _add_after_queue(self, proxy: ProxySettings) -> None:
        proxy_address = Address(self._get_connect_address(proxy.listen))
        if ":" in proxy_address.host:
            next_hop, bind_options = f"ipv6:{proxy_address.host}", {"smtp_bind_address6": "::1"}
        else:
            next_hop, bind_options = proxy_address.host, {"smtp_bind_address": "127.0.0.1"}
        self._add_public_listener(
            content_filter=f"nbmilter:[{next_hop}]:{proxy_address.port}",
            receive_override_options="no_address_mappings",
        )
        # Without these options, the transport would inherit main.cf's settings for outbound mail.
        self._add_service(
            f"nbmilter unix - - {self.chroot} - 20 smtp",
            **(bind_options if proxy_address.is_loopback else {}),
            smtp_send_xforward_command="yes",
            smtp_tls_security_level="none",
            smtp_tls_policy_maps="",
            smtp_tls_wrappermode="no",
            smtp_sasl_auth_enable="no",
            # With `enforce`, Postfix 3.11 would bounce REQUIRETLS mail on this hop.
            smtp_requiretls_policy="opportunistic",
            # Empty. The reference stops an older postconf from warning of an unused parameter.
            smtp_fallback_relay="${smtp_requiretls_policy?}",
            smtp_discard_ehlo_keywords="",
            # The rest would change the message, and so break its DKIM signature.
            disable_mime_output_conversion="yes",
            smtp_generic_maps="",
            smtp_line_length_limit="0",
            **{
                f"smtp_{part}_checks": ""
                for part in ("header", "mime_header", "nested_header", "body")
            },
        )
        self._add_reinjection(
            proxy,
            content_filter="",
            receive_override_options="no_unknown_recipient_checks,no_header_body_checks,no_milters",
        )
        # An option of the cleanup service added last. The public listener has enforced
        # hopcount_limit, and the filter's extra hop would bounce mail that is at the limit.
        self._add_option("hopcount_limit", "10000")

    def _add_front(self, proxy: ProxySettings) -> None:
        if proxy.uses_xclient:
            source = self._get_source_network(proxy.upstream)
            client_options = {
                "smtpd_authorized_xclient_hosts": source,
                "smtpd_upstream_proxy_protocol": "",
            }
        else:
            client_options = {"smtpd_upstream_proxy_protocol": "haproxy"}
        self.master_cf.append(
            f"# Remove the `{self.smtp_service} inet` line, since nbmilter takes that port."
        )
        size_limit = self.message_size_limit and self.message_size_limit + MAX_ADDED_HEADER_BYTES
        self._add_upstream(proxy, size_limit, smtpd_sasl_auth_enable="no", **client_options)

    def _add_public_listener(self, **options: str) -> None:
        self.master_cf += [
            f"# This replaces the `{self.smtp_service} inet` line; keep any -o options of yours.",
            "# With postscreen, add the options to the `smtpd pass` line instead.",
            "# Don't add them to the submission port.",
        ]
        self._add_service(f"{self.smtp_service} inet n - {self.chroot} - - smtpd", **options)

    def _add_reinjection(self, proxy: ProxySettings, **options: str) -> None:
        source = self._get_source_network(proxy.upstream)
        stages = ("client", "helo", "sender", "recipient", "data", "end_of_data")
        self._add_upstream(
            proxy,
            0,  # The first listener has checked the size, without nbmilter's headers.
            mynetworks=source,
            smtpd_authorized_xforward_hosts=source,
            smtpd_client_event_limit_exceptions=source,
            # With `reject`, a wrong --nbmilter-address would bounce all mail.
            smtpd_relay_restrictions="permit_mynetworks,defer",
            **{f"smtpd_{stage}_restrictions": "" for stage in stages},
            smtpd_proxy_filter="",
            smtpd_upstream_proxy_protocol="",
            # It must accept every ESMTP parameter that the proxy advertises.
            smtpd_discard_ehlo_keywords="",
            smtpd_discard_ehlo_keyword_address_maps="",
            **options,
        )

    def _add_upstream(self, proxy: ProxySettings, size_limit: int, **options: str) -> None:
        self.master_cf.append("# Where nbmilter hands mail to Postfix, with room for its headers.")
        if socket_path := proxy.effective_upstream_socket:
            self.master_cf.append(
                f"# Remove any `{proxy.upstream} inet` line. nbmilter needs the group postdrop."
            )
        # Behind Postfix, the first listener limits the clients. A second limit would stall them.
        process_limit = "-" if proxy.placement == "front" else "0"
        service = f"{socket_path.name} unix" if socket_path else f"{proxy.upstream} inet"
        self._add_service(
            f"{service} n - {self.chroot} - {process_limit} smtpd",
            **options,
            smtpd_tls_security_level="none",
            # Postfix would treat mail from loopback as local, and rewrite its headers.
            local_header_rewrite_clients="",
            message_size_limit=str(size_limit),
            cleanup_service_name=CLEANUP_SERVICE,
        )
        self._add_service(
            f"{CLEANUP_SERVICE} unix n - {self.chroot} - 0 cleanup", message_size_limit="0"
        )

    def _add_service(self, line: str, **options: str) -> None:
        self.master_cf.append(line)
        self.services.append((line, {}))
        for name, value in options.items():
            self._add_option(name, value)

    def _add_option(self, name: str, value: str) -> None:
        self.master_cf.append(f"  -o {format_option(name, value)}")
        self.services[-1][1][name] = value

    def format_milter_address(self, listen: SocketAddress) -> str:
        if listen.path:
            return format_milter_socket(listen.path)
        return f"inet:{self._get_connect_address(listen)}"

    def _get_connect_address(self, listen: Address) -> str:
        if listen.host not in ("0.0.0.0", "::"):
            return str(listen)
        return f"{_bracket_ipv6(self.nbmilter_address or '127.0.0.1')}:{listen.port}"

    def _get_source_network(self, upstream: Address) -> str:
        """Return the source of nbmilter's connections to `upstream`, in mynetworks syntax."""
        if upstream.is_loopback:
            return "[::1]" if ":" in upstream.host else "127.0.0.0/8"
        if self.nbmilter_address is None:
            raise InvalidInputError(
                f"Postfix is at {upstream}, which is not a loopback address. Set "
                "--nbmilter-address to the source address of this host's connections to it"
            )
        return _bracket_ipv6(self.nbmilter_address)


def _bracket_ipv6(host: str) -> str:
    return f"[{host}]" if ":" in host else host
