"""The operator's credential: a random token that Flower's own command sends, and of which the server has a hash."""

import hashlib
import re
import secrets
from base64 import b64decode, b64encode

_HEADER = "# Whoever has this file can start runs. Flower's command reads it from FLWR_HOME.\n"


def make_token() -> str:
    return secrets.token_hex(32)


def hash_of(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()


def render_credentials(address: str, token: str) -> str:
    """As `flwr login` stores a token. It never expires, so the one to refresh it is never used."""
    entries = {"authn-type": "oidc", "oidc-access-token": token, "oidc-refresh-token": "none"}
    lines = (
        f"flower.account-auth.{address}.{key}: {b64encode(text.encode()).decode()}\n" for key, text in entries.items()
    )
    return _HEADER + "".join(lines)


def read_token(credentials: str) -> str:
    if not (found := re.search(r"\.oidc-access-token: +(\S+)", credentials)):
        raise ValueError("it holds no token")
    return b64decode(found[1], validate=True).decode("ascii")
