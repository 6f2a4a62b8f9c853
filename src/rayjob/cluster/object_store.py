"""S3 and Google Cloud Storage, as an alternative to Ray's package store."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from rayjob.cluster.http import BodyFactory
from rayjob.errors import ClusterError, ConfigError
from rayjob.protocol.filesystem import read_chunks

TOUCH_AFTER_SECONDS = 3600
"""The age at which `retain_object` resets an object's creation time."""

_GCS_TIMEOUT_SECONDS = 1800
"""Google's client applies its timeout, 60 s by default, to the whole write of a 50 MiB part."""


class ObjectStore:
    """The objects under one `s3://` or `gs://` URL. Object names are relative to that URL."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._is_s3 = url.startswith("s3:")
        try:
            import smart_open

            # All threads share one client, because creating it is slow and not thread-safe.
            with self._translate_errors("write to"):
                self._client = _create_s3_client() if self._is_s3 else _create_gcs_client()
        except ImportError:
            extra = "s3" if self._is_s3 else "gcs"
            raise ConfigError(
                f"`store = {url!r}` needs rayjob's `{extra}` extra",
                f"add `--with 'smart-open[{extra}]'` to its `uv tool install`, or if rayjob is "
                f"in the project's lock, run `uv add --dev 'smart-open[{extra}]'`",
            ) from None
        self._smart_open = smart_open.open

    def retain_object(self, name: str) -> bool:
        """Return whether the object exists.

        An old object is copied onto itself, so that no lifecycle rule deletes it during the job.
        """
        bucket, key = self._get_bucket_and_key(name)
        try:
            if self._is_s3:
                self._touch_s3_object(bucket, key)
            else:
                self._touch_gcs_object(bucket, key)
        except Exception:
            # Without permission to list, a missing object is reported as "access denied".
            # `put_object` reports any real error.
            return False
        return True

    def has_object(self, name: str) -> bool:
        with self._translate_errors("read from"):
            try:
                self._open_object(name, "rb").close()
            except Exception as error:
                if re.search("NoSuchKey|not found", str(error)):
                    return False
                raise
        return True

    def list_objects(self, prefix: str) -> list[str]:
        """Return the names of the objects under `prefix`, relative to it. It ends with a slash."""
        bucket, key_prefix = self._get_bucket_and_key(prefix)
        with self._translate_errors("list"):
            if self._is_s3:
                paginator = self._client.get_paginator("list_objects_v2")
                pages = paginator.paginate(Bucket=bucket, Prefix=key_prefix)
                keys = [item["Key"] for page in pages for item in page.get("Contents", [])]
            else:
                keys = [blob.name for blob in self._client.list_blobs(bucket, prefix=key_prefix)]
        return [key.removeprefix(key_prefix) for key in keys]

    def list_directories(self, prefix: str) -> list[str]:
        """Return each path component that follows `prefix`, which ends with a slash."""
        bucket, key_prefix = self._get_bucket_and_key(prefix)
        with self._translate_errors("list"):
            if self._is_s3:
                paginator = self._client.get_paginator("list_objects_v2")
                pages = paginator.paginate(Bucket=bucket, Prefix=key_prefix, Delimiter="/")
                keys = [item["Prefix"] for page in pages for item in page.get("CommonPrefixes", [])]
            else:
                blobs = self._client.list_blobs(bucket, prefix=key_prefix, delimiter="/")
                keys = [key for page in blobs.pages for key in page.prefixes]
        return [key.removeprefix(key_prefix).removesuffix("/") for key in keys]

    def read_object(self, name: str, offset: int = 0) -> Iterator[bytes]:
        with self._translate_errors("read from"), self._open_object(name, "rb") as file:
            if offset:
                file.seek(offset)
            yield from read_chunks(file)

    def put_object(self, name: str, body: BodyFactory, size: int) -> None:
        with self._translate_errors("write to"), self._open_object(name, "wb") as file:
            for chunk in body():
                file.write(chunk)

    def _touch_s3_object(self, bucket: str, key: str) -> None:
        location = {"Bucket": bucket, "Key": key}
        if _is_old(self._client.head_object(**location)["LastModified"]):
            self._client.copy_object(**location, CopySource=location, MetadataDirective="REPLACE")

    def _touch_gcs_object(self, bucket: str, key: str) -> None:
        blob = self._client.bucket(bucket).get_blob(key)
        if _is_old(blob.time_created):
            blob.bucket.copy_blob(blob, blob.bucket)

    def _get_bucket_and_key(self, name: str) -> tuple[str, str]:
        path = f"{self._url}/{name}".partition("://")[2]
        bucket, _, key = path.partition("/")
        return bucket, key

    def _open_object(self, name: str, mode: str) -> Any:
        parameters = {"client": self._client}
        if mode == "wb" and not self._is_s3:
            parameters["blob_open_kwargs"] = {"timeout": _GCS_TIMEOUT_SECONDS}
        return self._smart_open(
            f"{self._url}/{name}",
            mode,
            compression="disable",
            transport_params=parameters,
        )

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except ImportError:
            raise
        except Exception as error:  # The cloud libraries have no common base exception.
            raise ClusterError(
                f"cannot {action} {self._url}: {error}",
                "check the bucket's name and your cloud credentials",
            ) from None


def _is_old(creation_time: datetime) -> bool:
    return time.time() - creation_time.timestamp() > TOUCH_AFTER_SECONDS


def _create_s3_client() -> Any:
    import boto3

    return boto3.client("s3")


def _create_gcs_client() -> Any:
    from google.cloud import storage

    return storage.Client()
