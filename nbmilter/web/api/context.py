"""What a handler receives, and the description of a route from which it is called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbmilter.auth.principal import Principal
from nbmilter.config.root import Settings
from nbmilter.enums import ApiScope
from nbmilter.storage import Store
from nbmilter.web.api.message_processes import MessageProcessPool
from nbmilter.web.api.schemas import Input, NoParameters

PATH_PREFIX = "/api/v1"
MESSAGE_MEDIA_TYPE = "message/rfc822"


@dataclass(frozen=True)
class ApiRequest[Parameters]:
    settings: Settings
    store: Store
    message_pool: MessageProcessPool
    principal: Principal
    parameters: Parameters  # From the query string.
    body: Any  # An instance of `Route.body_type`.
    quarantine_id: str  # The `{id}` of the path, if it has one.


@dataclass(frozen=True)
class Route:
    """The handler's name and docstring are the operation's id and description.

    A handler that is not a coroutine function runs in a thread. The type `bytes` means a message.
    """

    method: str
    path: str
    handler: Callable[[ApiRequest[Any]], Any]
    scope: ApiScope | None  # None permits any key.
    response_type: type | None
    parameter_type: type[Input] = NoParameters
    body_type: type[Input | bytes] | None = None
