"""Applies the generated Postfix lines to the listeners and milters that a site already has."""

from nbmilter.config.listeners import MilterSettings
from nbmilter.config.postfix_syntax import split_list
from nbmilter.config.root import Settings
from nbmilter.errors import NotFoundError
from nbmilter.postfix.config_generator import PostfixConfig
from nbmilter.postfix.listeners import (
    PostfixListener,
    format_endpoint,
    has_endpoint,
    read_listeners,
    select_public_listener,
)
from nbmilter.postfix.postconf import is_chrooted
from nbmilter.postfix.report_addresses import build_report_parameters, read_report_parameters
from nbmilter.postfix.submission import (
    get_submission_milter_address,
    is_submission_listener,
    read_submission_services,
)
from nbmilter.setup.postfix_editor import PostfixEditor, query_postconf

# The options of the public listener that decide what happens to a message after it is queued.
_QUEUE_OPTIONS = ("content_filter", "receive_override_options")


def find_public_listeners(settings: Settings, name: str | None) -> list[PostfixListener]:
    """Return the listener `name`, or else all on the port that takes mail from outside."""
    listeners = read_listeners()
    if not (selected := select_public_listener(listeners, settings, name)):
        raise NotFoundError(
            f"master.cf has no SMTP listener {f'named {name}' if name else 'on port 25'}. Give "
            f"--smtp-service one of: {', '.join(listener.name for listener in listeners)}"
        )
    others = (each for each in listeners if each.address.port == selected.address.port)
    return [selected, *(each for each in others if each != selected and not name)]


def get_smtpd_service(editor: PostfixEditor, listener: PostfixListener) -> str:
    """Return the `name/type` of the smtpd service, which is another one behind postscreen."""
    service = f"{listener.name}/inet"
    if query_postconf("-Fh", f"{service}/command").split()[0] != "postscreen":
        return service
    name = editor.read_options(service).get("smtpd_service_name")
    return f"{name or query_postconf('-xh', 'smtpd_service_name')}/pass"


def connect_postfix(
    editor: PostfixEditor, settings: Settings, listeners: list[PostfixListener]
) -> None:
    """Make `listeners` and the submission services pass mail to nbmilter."""
    public_name, parameters = listeners[0].name, listeners[0].parameters
    public_services = list(dict.fromkeys(get_smtpd_service(editor, each) for each in listeners))
    config = PostfixConfig(
        public_name,
        int(parameters["message_size_limit"]),
        chroot="y" if is_chrooted(public_name) else "n",
        smtpd_milters=parameters["smtpd_milters"],
        submission_services=[
            service
            for service in read_submission_services((), "")
            if f"{service.name}/inet" not in public_services
        ],
    )
    config.render(settings)
    if address := get_submission_milter_address(settings):
        editor.edits.milter_endpoint = format_endpoint(address)
    if settings.milter:
        entry = config.format_milter_address(settings.milter.listen)
        _add_milter(editor, entry, listeners, public_services)
    if settings.report_addresses.labels_by_address:
        for name, value in build_report_parameters(settings, read_report_parameters()).items():
            editor.set_parameter(name, value)
    for line, options in config.services:
        service = "/".join(line.split()[:2])
        is_public = service == f"{public_name}/inet"
        if not is_public:
            editor.add_service(service, line)
        for each in public_services if is_public else [service]:
            editor.set_options(each, options)
    if settings.milter:
        _copy_queue_options(editor, settings.milter, public_services[0])


def _add_milter(
    editor: PostfixEditor, entry: str, listeners: list[PostfixListener], services: list[str]
) -> None:
    endpoint = editor.edits.milter_endpoint
    if any(
        each.parameters["milter_default_action"] not in ("tempfail", "shutdown")
        or each.parameters["milter_protocol"] != "6"
        for each in listeners
    ):
        # The site's values stay in effect for its other milters.
        entry = f"{{ {entry}, default_action=tempfail, protocol=6 }}"

    def append_entry(milters: str | None) -> str:
        if milters and has_endpoint(milters, endpoint):
            return milters
        return ", ".join((*split_list(milters or ""), entry))

    is_inherited = False
    for service in services:
        if (milters := editor.read_options(service).get("smtpd_milters")) is None:
            is_inherited = True
        else:
            editor.set_options(service, {"smtpd_milters": append_entry(milters)})
    main_milters = editor.read_parameter("smtpd_milters")
    if is_inherited and not has_endpoint(query_postconf("-xh", "smtpd_milters"), endpoint):
        for service in _find_filter_return_services(editor, listeners):
            editor.set_options(service, {"smtpd_milters": main_milters or ""})
        editor.set_parameter("smtpd_milters", append_entry(main_milters))


def _find_filter_return_services(
    editor: PostfixEditor, public_listeners: list[PostfixListener]
) -> list[str]:
    """Return the services on which a content_filter's mail would pass the milter a second time."""
    if not any(listener.parameters["content_filter"] for listener in public_listeners):
        return []
    return [
        f"{listener.name}/inet"
        for listener in read_listeners()
        if all(listener.name != each.name for each in public_listeners)
        and listener.address.is_loopback
        and not is_submission_listener(listener)
        and not listener.parameters["content_filter"]
        and "no_milters" not in listener.parameters["receive_override_options"]
        and "smtpd_milters" not in editor.read_options(f"{listener.name}/inet")
    ]


def _copy_queue_options(editor: PostfixEditor, milter: MilterSettings, service: str) -> None:
    """Released mail must pass the same content_filter as other mail."""
    options = editor.read_options(service)
    editor.set_options(
        f"{milter.reinjection_address}/inet",
        {name: options[name] for name in _QUEUE_OPTIONS if name in options},
    )
