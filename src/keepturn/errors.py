"""Exceptions whose messages are shown to the user."""


class KeepturnError(Exception):
    """An error that the user can fix. The message names the cause."""


class SettingsError(KeepturnError, ValueError):
    """The setting `key` is unknown or has an invalid value."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key
        self.problem = problem
