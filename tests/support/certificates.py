"""A certificate for 127.0.0.1 that signs itself, and its key."""

import subprocess


def certificate(folder):
    cert, key = folder / "cert.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    return cert, key
