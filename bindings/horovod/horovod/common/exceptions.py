"""What calls raise."""

from halay.exceptions import HorovodInternalError, HostsUpdatedInterrupt

__all__ = ["HorovodInternalError", "HorovodVersionMismatchError", "HostsUpdatedInterrupt"]


class HorovodVersionMismatchError(ImportError):
    """For scripts that catch it. Halay is built against no framework, and never raises it."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"{name} {version} was found, and {installed_version} expected")
        self.name, self.version, self.installed_version = name, version, installed_version
