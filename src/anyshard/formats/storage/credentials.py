"""What obstore must be told about a store, beyond the variables that it reads by itself."""

from __future__ import annotations

import configparser
import os
from typing import Any

from anyshard.errors import CheckpointError

_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
}
_OWN_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_SKIP_SIGNATURE")
_PROFILE_KEYS = {
    "aws_access_key_id": "access_key_id",
    "aws_secret_access_key": "secret_access_key",
    "aws_session_token": "session_token",
}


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
            config |= _aws_keys(profile)
        if not endpoint.startswith("http://") and "AWS_UNSIGNED_PAYLOAD" not in os.environ:
            config["unsigned_payload"] = True  # TLS guards the bytes, with no SHA-256 of them
    return config, {"allow_http": True} if endpoint.startswith("http://") else {}


def _aws_profile() -> dict[str, str]:
    """The current profile's entries in AWS's two files."""
    name, found = os.environ.get("AWS_PROFILE") or "default", dict[str, str]()
    for variable, default, section in (
        ("AWS_CONFIG_FILE", "~/.aws/config", name if name == "default" else f"profile {name}"),
        ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", name),
    ):
        file = os.path.expanduser(os.environ.get(variable) or default)
        parser = configparser.ConfigParser(interpolation=None, strict=False)
        try:
            parser.read(file, "utf-8-sig")
        except (configparser.Error, UnicodeError):  # whose text could show a key
            raise CheckpointError(f"{file} cannot be read as AWS's settings") from None
        if parser.has_section(section):
            found |= parser[section]
    return found


def _aws_keys(profile: dict[str, str]) -> dict[str, str]:
    """The profile's keys. With none, obstore asks for those of the container or the machine."""
    keys = {ours: profile[theirs] for theirs, ours in _PROFILE_KEYS.items() if theirs in profile}
    if not keys and (name := os.environ.get("AWS_PROFILE")):
        raise CheckpointError(
            f"the AWS profile {name!r} holds no keys; put them in the environment, as `aws "
            "configure export-credentials --format env` does"
        )
    is_contained = any(name.startswith("AWS_CONTAINER_CREDENTIALS") for name in os.environ)
    may_ask = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
    if not (keys or is_contained or may_ask):
        raise CheckpointError(
            "there are no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_SKIP_SIGNATURE=true for a public bucket"
        )
    return keys
