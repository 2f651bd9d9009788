"""The base types of the JSON messages between the bundle and the sidecar. Keys are in camel case."""

from msgspec import Struct


class Message(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """An unknown key is an error, so that a field renamed on one side cannot silently take its default."""


class HostObject(Struct, rename="camel", omit_defaults=True):
    """An object that the host defines, and may extend."""
