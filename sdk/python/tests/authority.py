"""A test certificate authority and token issuer, for daemons that listen on TCP."""

import subprocess
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

SIGN_WITH_CA = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]


class Authority:
    """Creates the files that a daemon needs in `folder`: ca.pem, server.pem, server.key and jwks.json."""

    ISSUER = "https://example.com"

    def __init__(self, folder, addresses):
        self.folder, self.key = folder, ec.generate_private_key(ec.SECP256R1())
        self.openssl("ca", "/CN=ca")
        names = ",".join(f"IP:{address}" for address in addresses)
        self.openssl("server", "/CN=server", *SIGN_WITH_CA, "-addext", f"subjectAltName={names}")
        public = jwt.algorithms.ECAlgorithm.to_jwk(self.key.public_key())
        (folder / "jwks.json").write_text(f'{{"keys": [{public}]}}')

    def certify(self, user):
        """Issues a client certificate, and returns the `Client` options that use it."""
        self.openssl(user, f"/O=acme/CN={user}", *SIGN_WITH_CA)
        return {"cert_file": self.folder / f"{user}.pem", "key_file": self.folder / f"{user}.key"}

    def token(self, user):
        claims = {"iss": self.ISSUER, "aud": "sandboxd", "sub": user, "tenant": "acme", "scope": "audit"}
        return jwt.encode({**claims, "exp": int(time.time()) + 3600}, self.key, "ES256")

    def openssl(self, name, subject, *rest):
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt group:P-256 -nodes -keyout {name}.key -out {name}.pem"
        )
        subprocess.run(
            [*command.split(), "-subj", subject, *rest], cwd=self.folder, check=True, capture_output=True
        )
