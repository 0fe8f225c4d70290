"""HTML and redirect responses."""

from functools import cache

from aiohttp import web

from nbmilter.util.templates import create_template_environment

_get_environment = cache(create_template_environment)


def render_template(name: str, status: int, /, **variables: object) -> web.Response:
    template = _get_environment("nbmilter.web.console").get_template(name)
    body = template.render(variables).encode(errors="replace")
    return web.Response(body=body, status=status, content_type="text/html", charset="utf-8")


def create_redirect(location: str) -> web.Response:
    return web.Response(status=303, headers={"Location": location})
