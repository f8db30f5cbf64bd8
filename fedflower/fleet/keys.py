"""The fleet's certificate authority, its server certificate and its devices' keys."""

import secrets
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
    load_ssh_public_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedflower.blind.identity import PeerRoster, point_of
from fedflower.fleet.spec import LOOPBACK, parse_ip

LIFETIME = timedelta(days=3650)
# nginx checks its upstream's certificate against DNS names only, never against addresses.
UPSTREAM_NAME = "localhost"


class KeyPair(NamedTuple):
    """The text of a private key, and of its certificate or public key."""

    private: str
    public: str


def make_certificates(host: str) -> tuple[KeyPair, KeyPair]:
    """A new authority, and the certificate that it issues to the server."""
    # Two fleets' authorities must differ by name, or a bundle that holds both is ambiguous.
    return _issue(host, _name(f"fedflower CA {secrets.token_hex(4)}"), _new_key())


def renew_certificates(host: str, authority: KeyPair) -> tuple[KeyPair, KeyPair]:
    """The same authority for another lifetime, and a new server key. Whoever trusts the old certificate accepts it."""
    subject = x509.load_pem_x509_certificate(authority.public.encode()).subject
    return _issue(host, subject, signing_key(authority))


def signing_key(authority: KeyPair) -> ec.EllipticCurvePrivateKey:
    certificate = x509.load_pem_x509_certificate(authority.public.encode())
    key = load_pem_private_key(authority.private.encode(), None)
    if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != certificate.public_key():
        raise ValueError("it belongs to another authority")
    return key


def sign_roster(authority: KeyPair, public_keys: Mapping[str, str], after: int = 0) -> str:
    """`public_keys` has each device's by its name, and `after` is the version of the roster before."""
    keys = {name: load_ssh_public_key(text.encode()) for name, text in public_keys.items()}
    points = {name: point_of(key) for name, key in keys.items() if isinstance(key, ec.EllipticCurvePublicKey)}
    return PeerRoster.signed(points, signing_key(authority), after).model_dump_json(indent=2) + "\n"


def expiry(certificate: str) -> datetime:
    return x509.load_pem_x509_certificate(certificate.encode()).not_valid_after_utc


def as_flower_stores_it(public_key: str) -> bytes:
    return load_ssh_public_key(public_key.encode()).public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def _issue(host: str, issuer: x509.Name, authority_key: ec.EllipticCurvePrivateKey) -> tuple[KeyPair, KeyPair]:
    server_key = _new_key()
    authority = _draft(issuer, issuer, authority_key, is_authority=True).sign(authority_key, hashes.SHA384())
    server = (
        _draft(_name("fedflower server"), issuer, server_key, is_authority=False)
        .add_extension(x509.SubjectAlternativeName(_server_names(host)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), critical=False)
        .sign(authority_key, hashes.SHA384())
    )
    return _as_pem(authority_key, authority), _as_pem(server_key, server)


def make_device_key() -> KeyPair:
    """An ECDSA key in OpenSSH's format, the only kind that Flower accepts from a SuperNode."""
    key = _new_key()
    return KeyPair(
        key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()).decode(),
        key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode() + "\n",
    )


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _server_names(host: str) -> list[x509.GeneralName]:
    # The ServerApp calls the SuperLink at 127.0.0.1. Without that entry, runs stay pending with no message.
    names = dict.fromkeys([host.lower(), LOOPBACK, UPSTREAM_NAME])
    return [x509.IPAddress(address) if (address := parse_ip(name)) else x509.DNSName(name) for name in names]


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, *, is_authority: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # for machines whose clocks are behind this one's
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _as_pem(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> KeyPair:
    return KeyPair(
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
        certificate.public_bytes(Encoding.PEM).decode(),
    )
