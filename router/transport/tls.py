"""TLS toward engines."""

import ssl
from collections.abc import Sequence
from pathlib import Path

from router.errors import UsageError


def engine_tls(authorities: Sequence[Path], certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    """None if the system's defaults will do."""
    if not (authorities or certificate):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if authorities else ssl.create_default_context()
    path = None
    try:
        for path in authorities:
            context.load_verify_locations(path)
        if (path := certificate) is not None:
            context.load_cert_chain(path, key)
    except OSError as error:
        raise UsageError(f"can't load the certificate {path}: {error}") from None
    return context
