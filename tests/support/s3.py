"""A throwaway S3-compatible server on loopback."""

import json
import os
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

ACCESS_KEY = "dummy-access-key"
SECRET_KEY = "dummy-secret-key"
REGION = "us-east-1"


@dataclass(frozen=True)
class S3:
    endpoint: str

    def client(self):
        import boto3

        keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
        return boto3.client("s3", endpoint_url=self.endpoint, region_name=REGION, **keys)

    def put(self, url, content):
        """Store bytes at s3://bucket/key, making the bucket if need be."""
        bucket, key = url.removeprefix("s3://").split("/", 1)
        client = self.client()
        client.create_bucket(Bucket=bucket)
        client.put_object(Bucket=bucket, Key=key, Body=content)

    def airflow_connection(self):
        """The value of an AIRFLOW_CONN_... variable."""
        extra = {"endpoint_url": self.endpoint, "region_name": REGION}
        return json.dumps({"conn_type": "aws", "login": ACCESS_KEY, "password": SECRET_KEY, "extra": extra})


@contextmanager
def running_s3():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        # Even a client that misses its connection must stay on loopback, and away from real credentials.
        fallback = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy-fallback-key",
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        with mock.patch.dict(os.environ, fallback):
            yield S3(endpoint)
    finally:
        server.stop()
