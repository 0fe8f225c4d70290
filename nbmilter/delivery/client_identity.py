"""Encodes a message's original client for Postfix: XFORWARD, XCLIENT and the PROXY protocol."""

import re

from nbmilter.mail.envelope import Client

XFORWARD_ATTRIBUTES = "NAME ADDR PORT PROTO HELO IDENT SOURCE"
NAME_LOOKUP_FAILED = "[TEMPUNAVAIL]"
_UNAVAILABLE = "[UNAVAILABLE]"
_MAX_COMMAND_LENGTH = 500


def parse_xforward_client(attributes: dict[str, str]) -> Client:
    port = decode_xforward_value(attributes, "PORT")
    return Client(
        address=decode_xforward_value(attributes, "ADDR").lower().removeprefix("ipv6:"),
        port=int(port) if port.isdecimal() and len(port) <= 5 else 0,
        name=decode_xforward_value(attributes, "NAME"),
        helo=decode_xforward_value(attributes, "HELO"),
    )


def decode_xforward_value(attributes: dict[str, str], name: str) -> str:
    value = attributes.get(name, _UNAVAILABLE)
    if "+" in value:
        value = re.sub(r"\+([0-9A-F]{2})", lambda match: chr(int(match[1], 16)), value)
    return "" if value.upper() == _UNAVAILABLE else value


def encode_client_attributes(client: Client) -> dict[str, str]:
    """Return the XFORWARD and XCLIENT attributes of `client`, encoded as xtext.

    NAME is always included, because Postfix would otherwise keep `localhost`.
    """
    values = {
        "NAME": client.name,
        "ADDR": f"IPV6:{client.address}" if ":" in client.address else client.address,
        "PORT": str(client.port or ""),
        "HELO": client.helo[:255],
    }
    if client.login:
        values["LOGIN"] = client.login
    return {name: _encode_xtext(value) or _UNAVAILABLE for name, value in values.items()}


def build_attribute_commands(
    verb: str, attributes: dict[str, str], supported_attributes: str
) -> list[str]:
    """Return the fewest `verb` commands that carry `attributes` within SMTP's line limit.

    Attributes that are not in `supported_attributes`, from the EHLO reply, are omitted.
    """
    commands: list[str] = []
    supported_names = supported_attributes.upper().split()
    for name, value in attributes.items():
        if name in supported_names:
            if not commands or len(commands[-1]) + len(name) + len(value) > _MAX_COMMAND_LENGTH:
                commands.append(verb)
            commands[-1] += f" {name}={value}"
    return commands


def build_proxy_header(client: Client, server_port: int) -> str:
    family, server = ("TCP6", "::1") if ":" in client.address else ("TCP4", "127.0.0.1")
    return f"PROXY {family} {client.address} {server} {client.port} {server_port}"


def _encode_xtext(value: str) -> str:
    """Encode `value` as in RFC 3461 section 4."""
    encoded = value.encode(errors="surrogateescape")
    return re.sub(rb"[^!-*,-<>-~]", lambda match: b"+%02X" % match[0][0], encoded).decode()
