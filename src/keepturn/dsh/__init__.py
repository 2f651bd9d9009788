"""The DeepSeek Harness (DSH) integration: the sidecar, the installer, and the JavaScript in `bundle/`."""


def patch(**settings: object) -> str:
    """Return the path of a patch file that loads Keepturn: `DeepSeekHarness(patches=(patch(),))`.

    `settings` are validated immediately. The file is deleted when this process exits.
    """
    # Imported here, because the sidecar imports this package and must start quickly.
    from keepturn.dsh.installation.installer import write_patch

    return str(write_patch(settings))
