"""TLS toward clients and toward replicas."""

import ssl

from replica.command.errors import UsageError
from router.settings import Settings


def for_clients(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert_path is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert_path, settings.tls_key_path, password="")
    except OSError:
        raise UsageError("--tls-cert-path and --tls-key-path must be a PEM chain and its plain key") from None
    return context


def for_replicas(settings: Settings) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not settings.worker_ca_path:
        context.load_default_certs()
    for path in settings.worker_ca_path:
        try:
            context.load_verify_locations(path)
        except OSError:
            raise UsageError(f"--worker-ca-path: {path} holds no PEM certificate") from None
    if settings.worker_cert_path:
        try:
            context.load_cert_chain(settings.worker_cert_path, settings.worker_key_path, password="")
        except OSError:
            raise UsageError(
                "--worker-cert-path and --worker-key-path must be a PEM chain and its plain key"
            ) from None
    return context
