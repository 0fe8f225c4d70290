"""The OpenAPI 3.1 document, generated from the routes and their msgspec schemas."""

import inspect
from collections.abc import Sequence
from typing import Any

import msgspec

from nbmilter import __version__
from nbmilter.web.api.context import MESSAGE_MEDIA_TYPE, PATH_PREFIX, Route
from nbmilter.web.api.errors import ERROR_CODES
from nbmilter.web.api.schemas import ErrorOutput

type Json = dict[str, Any]

_ID_PARAMETER = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}


def build_openapi_document(routes: Sequence[Route]) -> Json:
    types: list[Any] = [ErrorOutput]
    for route in routes:
        types += filter(None, (route.parameter_type, route.body_type, route.response_type))
    references, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, Json] = {}
    for route in routes:
        query_schema = components[route.parameter_type.__name__]
        operation = _build_operation(route, schemas, query_schema)
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    for route in routes:
        components.pop(route.parameter_type.__name__, None)
    for component in components.values():
        _remove_empty_defaults(component)
    return {
        "openapi": "3.1.0",
        "info": {"title": "nbmilter", "version": __version__},
        "servers": [{"url": PATH_PREFIX}],
        "security": [{"key": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _build_operation(route: Route, schemas: dict[Any, Json], query_schema: Json) -> Json:
    def describe_content(content_type: type) -> Json:
        if content_type is bytes:
            return {MESSAGE_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}
        return {"application/json": {"schema": schemas[content_type]}}

    responses: Json = {"204": {"description": "success"}}
    if route.response_type:
        content = describe_content(route.response_type)
        responses = {"200": {"description": "success", "content": content}}
    for status, code in ERROR_CODES.items():
        responses[str(status)] = {"description": code, "content": describe_content(ErrorOutput)}
    parameters = [_ID_PARAMETER] if "{id}" in route.path else []
    _remove_empty_defaults(query_schema)
    parameters += (
        {
            "name": name,
            "in": "query",
            "required": name in query_schema["required"],
            "schema": schema.get("anyOf", [schema])[0],  # A query string has no null.
        }
        for name, schema in query_schema["properties"].items()
    )
    operation: Json = {
        "operationId": route.handler.__name__,
        "summary": inspect.getdoc(route.handler),
        "parameters": parameters,
        "responses": responses,
    }
    if route.scope:
        operation |= {"tags": [route.scope], "description": f"Needs the scope `{route.scope}`."}
    if route.body_type:
        operation["requestBody"] = {"required": True, "content": describe_content(route.body_type)}
    return operation


def _remove_empty_defaults(schema: Json) -> None:
    """An empty default means that the property is absent, and may not be a valid value."""
    for property_schema in schema.get("properties", {}).values():
        if property_schema.get("default") == "":
            del property_schema["default"]
