"""An S3 server on loopback, whose bucket `data` holds a folder. Arguments: the port, the folder."""

import sys
import threading
from pathlib import Path

import boto3
from moto import mock_aws
from moto.server import ThreadedMotoServer

if __name__ == "__main__":
    port, folder = int(sys.argv[1]), Path(sys.argv[2])
    # Filled in this process, so that the port opens only when all files are there.
    with mock_aws():
        client = boto3.client("s3", region_name="us-east-1")
        client.create_bucket(Bucket="data")
        for file in folder.rglob("*.*"):
            key = str(file.relative_to(folder.parent))
            client.put_object(Bucket="data", Key=key, Body=file.read_bytes())
        ThreadedMotoServer("127.0.0.1", port).start()
        threading.Event().wait()
