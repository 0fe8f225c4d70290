"""Errors that any layer may raise. Their messages are shown to the user without a traceback."""


class UserError(Exception):
    """The base class. Catch it, but raise a subclass: each corresponds to an HTTP status."""


class InvalidInputError(UserError):
    """An argument, a setting or the content of a file is invalid."""


class NotFoundError(UserError):
    """The requested file, message or record does not exist."""


class ConflictError(UserError):
    """The request is valid, but conflicts with the current state, such as a lock or a lease."""


class UnavailableError(UserError):
    """A dependency, such as the database or Postfix, is unavailable. A retry may succeed."""


class PermissionDeniedError(UserError):
    """The principal is not authorized to perform the operation."""
