"""What obstore must be told about a store, beyond the variables that it reads by itself."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from anyshard.errors import CheckpointError

VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT")  # how those of the clouds begin

_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
}
_OWN_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_SKIP_SIGNATURE")


def store_options(scheme: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The configuration of a store, and that of its HTTP client."""
    config: dict[str, Any] = {}
    endpoint = next(filter(None, map(os.environ.get, _ENDPOINTS[scheme])), "")
    if scheme == "s3":
        profile = _aws_profile()
        if not endpoint and (endpoint := profile.get("endpoint_url", "")):
            config["endpoint"] = endpoint
        if "region" in profile and not {"AWS_REGION", "AWS_DEFAULT_REGION"} & os.environ.keys():
            config["region"] = profile["region"]
        if not any(map(os.environ.get, _OWN_CREDENTIALS)):
            config["credential_provider"] = AwsCredentials()
        if not endpoint.startswith("http://") and "AWS_UNSIGNED_PAYLOAD" not in os.environ:
            config["unsigned_payload"] = True  # TLS guards the bytes, with no SHA-256 of them
    return config, {"allow_http": True} if endpoint.startswith("http://") else {}


@contextmanager
def _asking_botocore() -> Iterator[None]:
    try:
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError as error:
        raise CheckpointError(f"for s3://, install anyshard[cloud]: {error}") from None
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise CheckpointError(f"cannot get AWS's settings or credentials: {error}") from None


def _aws_profile() -> dict[str, str]:
    """The current profile's settings. One that doesn't exist matters only for its keys."""
    with _asking_botocore():
        from botocore.exceptions import ProfileNotFound
        from botocore.session import Session

        with suppress(ProfileNotFound):
            return dict(Session().get_scoped_config())
    return {}


class AwsCredentials:
    """Gives obstore the keys that boto3 finds: a profile's, a role's, SSO's or the machine's.

    boto3 renews those that it has fetched, but reads a file's keys only once. Tools rewrite that
    file as session keys expire, so each change of it gets a new session.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: list[str] = []
        self._renew()

    def __call__(self) -> Any:
        with self._lock, _asking_botocore():
            if self._versions != _versions_of(self._files):
                with suppress(CheckpointError):  # it is half written, so try again next time
                    self._renew()
            return self._provider()

    def _renew(self) -> None:
        with _asking_botocore():
            from botocore.session import Session
            from obstore.auth.boto3 import Boto3CredentialProvider

            session = Session()
            self._files = list(
                map(session.get_config_variable, ("config_file", "credentials_file"))
            )
            versions = _versions_of(self._files)
            if session.get_credentials() is None:
                raise CheckpointError(
                    "there are no AWS credentials; set AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or AWS_SKIP_SIGNATURE=true for a "
                    "public bucket"
                )
        # With no time to live, obstore asks for each request.
        self._provider = Boto3CredentialProvider(session, ttl=timedelta(0))
        self._versions = versions


def _versions_of(files: list[str]) -> dict[str, tuple[int, int, int]]:
    versions = {}
    for file in files:
        with suppress(OSError):
            about = os.stat(os.path.expanduser(os.path.expandvars(file)))
            versions[file] = about.st_ino, about.st_size, about.st_mtime_ns
    return versions
