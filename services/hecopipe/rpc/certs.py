"""Certificates: a folder of them that a cluster shares, or one that a paired device makes.

A folder's files are those of a Kubernetes TLS Secret. Devices get their addresses by DHCP, so a
peer is known by its authority and by a name that all members share, and never by its address.
"""

from __future__ import annotations

import hashlib
import os
import secrets
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hecopipe.core.errors import InputError
from hecopipe.storage.files import Reloaded

T = TypeVar("T")
_Key = ec.EllipticCurvePrivateKey

SHARED_NAME = "hecopipe"
_AUTHORITY, _CERTIFICATE, _KEY = "ca.crt", "tls.crt", "tls.key"
_MAX_FILE_BYTES = 1 << 20
# A board without a battery starts at 1970 in its own time zone. RFC 5280 reserves the end for
# "never expires".
_VALID_FROM = datetime(1969, 1, 1, tzinfo=timezone.utc)
_VALID_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=timezone.utc)
_PEM = serialization.Encoding.PEM
_PLAIN_KEY = _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()


@dataclass(frozen=True)
class Certs:
    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)
    peer_name: str
    scope: str  # the same throughout a cluster, and in no other
    members: dict[str, str] | None = None  # a paired cluster's names, by fingerprint
    reload: Callable[[], Certs] | None = field(default=None, compare=False, repr=False)

    def current(self) -> Certs:
        """Return the certificates as they are on disk now."""
        return self.reload() if self.reload else self


def fingerprint_of(certificate: bytes) -> str:
    """Return the start of the SHA-256 of a certificate in PEM, or "" if it is not one."""
    try:
        return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate.decode())).hexdigest()[:32]
    except ValueError:
        return ""


def make_device_certificate() -> tuple[bytes, bytes]:
    """Return a new key's self-signed certificate, and the key. A roster is what vouches for it."""
    key, name = ec.generate_private_key(ec.SECP256R1()), f"HeCoPipe device {secrets.token_hex(8)}"
    certificate = _member_builder(name, key, name, key).sign(key, hashes.SHA256())
    return certificate.public_bytes(_PEM), key.private_bytes(*_PLAIN_KEY)


def check_device_certificate(pem: bytes) -> None:
    """Refuse what TLS could not load, or would let sign for others."""
    try:
        certificate = x509.load_pem_x509_certificate(pem)
        certificate.verify_directly_issued_by(certificate)
        constraints = certificate.extensions.get_extension_for_class(x509.BasicConstraints)
        is_plain = certificate.public_bytes(_PEM) == pem and not constraints.value.ca
    except Exception:  # the library's errors for a bad certificate have no common class
        is_plain = False
    if not is_plain:
        raise InputError("that is not a device's certificate")


def has_certs(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in (_AUTHORITY, _CERTIFICATE, _KEY))


def write_certs(folder: Path) -> None:
    """Create a cluster's certificates. The authority's key is discarded, so no more are issued."""
    for name in (_AUTHORITY, _CERTIFICATE, _KEY):
        if os.path.lexists(folder / name):
            raise InputError(f"{folder} already has a {name}: choose another folder")
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = f"HeCoPipe cluster {secrets.token_hex(4)}"
    member = _member_builder(SHARED_NAME, key, issuer, authority_key)
    authority = _builder(issuer, authority_key, issuer, authority_key, is_authority=True)
    files = {
        _AUTHORITY: authority.sign(authority_key, hashes.SHA256()).public_bytes(_PEM),
        _CERTIFICATE: member.sign(authority_key, hashes.SHA256()).public_bytes(_PEM),
        _KEY: key.private_bytes(*_PLAIN_KEY),
    }
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).touch(mode=0o600 if name == _KEY else 0o644, exist_ok=False)
            (folder / name).write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write certificates to {folder}: {error.strerror}") from None


def follow_certs(folder: Path) -> Certs:
    """Read a folder of certificates, so that new connections use them as they are renewed."""
    paths = [folder / name for name in (_AUTHORITY, _CERTIFICATE, _KEY)]
    latest = Reloaded(paths, lambda: read_certs(folder))
    return replace(latest.get(), reload=latest.get)


def read_certs(folder: Path) -> Certs:
    """Validate a folder of certificates and re-encode them as PEM; gRPC's errors name no cause."""
    authorities = _read(folder / _AUTHORITY, x509.load_pem_x509_certificates)
    chain = _read(folder / _CERTIFICATE, x509.load_pem_x509_certificates)
    key = _read(folder / _KEY, lambda pem: serialization.load_pem_private_key(pem, None))
    if key.public_key() != chain[0].public_key():
        raise InputError(f"{folder / _KEY} is not the key of {_CERTIFICATE}: copy all three again")
    names: list[str] = []
    with suppress(x509.ExtensionNotFound):
        alternatives = chain[0].extensions.get_extension_for_class(x509.SubjectAlternativeName)
        names = alternatives.value.get_values_for_type(x509.DNSName)
    if not names:
        raise InputError(f"{folder / _CERTIFICATE} has no DNS name: issue it for {SHARED_NAME!r}")
    return Certs(
        b"".join(each.public_bytes(_PEM) for each in authorities),
        b"".join(each.public_bytes(_PEM) for each in chain),
        key.private_bytes(*_PLAIN_KEY),
        SHARED_NAME if SHARED_NAME in names else names[0].replace("*", SHARED_NAME),
        authorities[0].fingerprint(hashes.SHA256()).hex()[:16],
    )


def _read(path: Path, parse: Callable[[bytes], T]) -> T:
    try:
        with path.open("rb") as file:
            return parse(file.read(_MAX_FILE_BYTES))
    except OSError as error:
        raise InputError(
            f"cannot read {path} ({error.strerror}): --certs takes a folder from `hecopipe certs`"
        ) from None
    except TypeError:
        raise InputError(f"{path} has a passphrase: save it without one") from None
    except ValueError:
        raise InputError(f"{path} is damaged, or not in PEM: copy it again") from None


def _member_builder(subject: str, key: _Key, issuer: str, signer: _Key) -> x509.CertificateBuilder:
    usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    return (
        _builder(subject, key, issuer, signer, is_authority=False)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SHARED_NAME)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
    )


def _builder(
    subject: str, key: _Key, issuer: str, issuer_key: _Key, *, is_authority: bool
) -> x509.CertificateBuilder:
    uses = x509.KeyUsage(
        digital_signature=True, key_cert_sign=is_authority, content_commitment=False,
        key_encipherment=False, data_encipherment=False, key_agreement=False, crl_sign=False,
        encipher_only=False, decipher_only=False,
    )  # fmt: skip
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, issuer)]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_UNTIL)
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(uses, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(signer, critical=False)
    )
