"""The versions that a report records."""

import platform

__version__ = "0.1.0"

_PACKAGES = ("torch", "numba", "triton", "flashinfer-python", "nvidia-modelopt")


def versions() -> dict[str, str]:
    """Return the versions of moeconv, of Python, and of the installed packages that can affect the output."""
    from importlib import metadata  # It is slow to import, and `--help` does not need it.

    found = {"moeconv": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        for distribution in metadata.distributions(name=name):
            found[name] = distribution.version
    return found
