import platform
from importlib import metadata

__version__ = "0.1.0"


_PACKAGES = ("torch", "numba", "triton", "flashinfer-python", "nvidia-modelopt")


def versions() -> dict[str, str]:
    found = {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    return {"moeconv": __version__, "python": platform.python_version(), **found}
