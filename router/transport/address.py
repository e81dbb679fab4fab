"""Engine URLs, as people type them."""

import re
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urlsplit

_LOOPBACK = frozenset({"localhost", "127.0.0.1", "::1", "0.0.0.0", "::"})
_API_SUFFIX = re.compile(r"/v1(/chat/completions|/completions|/models)?$")
_HOST = re.compile(r"[a-z0-9._:%-]+")
_PATH = re.compile(r"[!-~]*")


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int
    base_path: str = ""

    @cached_property
    def netloc(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @cached_property
    def url(self) -> str:
        return f"{self.scheme}://{self.netloc}{self.base_path}"

    @cached_property
    def place(self) -> tuple[str, int, str]:
        """Equal for two spellings of one engine's address."""
        return "localhost" if self.host in _LOOPBACK else self.host, self.port, self.base_path


def parse_address(text: str) -> Address:
    """Accepts a missing scheme, a trailing slash and a trailing `/v1`. Raises ValueError, naming the cause."""
    text = text.strip()
    if "@" in text:
        raise ValueError("an engine's URL can't hold a user name or password; give its key with --api-key")
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        port = parts.port
    except ValueError:
        raise ValueError(f"{text!r} has a bad host or port; write it as host:8000 or [::1]:8000") from None
    if parts.scheme not in ("http", "https"):
        raise ValueError(f"{text!r} must start with http:// or https://")
    if not _HOST.fullmatch(parts.hostname or "") or port == 0:
        raise ValueError(f"{text!r} has a bad host or port; write it as host:8000 or [::1]:8000")
    if parts.query or parts.fragment or not _PATH.fullmatch(parts.path):
        raise ValueError(f"{text!r} must be a base URL, with no query or spaces")
    base_path = _API_SUFFIX.sub("", parts.path.rstrip("/"))
    return Address(parts.scheme, parts.hostname or "", port or (443 if parts.scheme == "https" else 80), base_path)
