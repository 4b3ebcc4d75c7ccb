"""Signing with the key of a site's kit, and checking a signature against the project's root certificate."""

from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import load_pem_private_key

_PSS = padding.PSS(padding.MGF1(SHA256()), padding.PSS.DIGEST_LENGTH)


class NotAuthentic(ValueError):
    """A signature or its certificate does not hold. The text completes "the signature cannot be trusted, since"."""


def sign(statement: bytes, key: bytes) -> bytes:
    """Sign with an RSA key in PEM form, as NVFlare's kits have."""
    private = load_pem_private_key(key, None)
    if not isinstance(private, rsa.RSAPrivateKey):
        raise ValueError("the key is not an RSA key")
    return private.sign(statement, _PSS, SHA256())


def _certified_key(certificate: bytes, signer: str, root: bytes) -> rsa.RSAPublicKey:
    try:
        issued = x509.load_pem_x509_certificate(certificate)
        issued.verify_directly_issued_by(x509.load_pem_x509_certificate(root))
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        raise NotAuthentic("its certificate was not issued by this project's root") from None
    if [name.value for name in issued.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)] != [signer]:
        raise NotAuthentic("its certificate is another participant's")
    if not issued.not_valid_before_utc <= datetime.now(UTC) <= issued.not_valid_after_utc:
        raise NotAuthentic("its certificate has expired, or is not yet valid")
    key = issued.public_key()
    if not isinstance(key, rsa.RSAPublicKey):
        raise NotAuthentic("its certificate holds no RSA key")
    return key


def verify(statement: bytes, signature: bytes, certificate: bytes, *, signer: str, root: bytes) -> None:
    """Raise `NotAuthentic` unless the participant `signer` signed the statement. Certificates are in PEM form."""
    try:
        _certified_key(certificate, signer, root).verify(signature, statement, _PSS, SHA256())
    except InvalidSignature:
        raise NotAuthentic("it is not the signature of this key and run") from None
