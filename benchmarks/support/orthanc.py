"""Debian's Orthanc as a PACS of our own: on loopback, with remote access and the DICOM port off."""

import io
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import requests
from pydicom import Dataset

_PROGRAM = Path("/usr/sbin/Orthanc")
_PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
_START_SECONDS = 60


class Orthanc:
    """A running server. `url` is its DICOMweb root."""

    def __init__(self, port: int) -> None:
        self.root = f"http://127.0.0.1:{port}"
        self.url = f"{self.root}/dicom-web"
        self.session = requests.Session()
        self.session.trust_env = False

    def store(self, dataset: Dataset) -> str:
        """Add an instance, and return Orthanc's id for it."""
        file = io.BytesIO()
        dataset.save_as(file, enforce_file_format=True)
        reply = self.session.post(f"{self.root}/instances", file.getvalue())
        reply.raise_for_status()
        return reply.json()["ID"]

    def delete(self, instance: str) -> None:
        """Remove the instance with that id."""
        self.session.delete(f"{self.root}/instances/{instance}").raise_for_status()

    def clear(self) -> None:
        """Remove everything."""
        for patient in self.session.get(f"{self.root}/patients").json():
            self.session.delete(f"{self.root}/patients/{patient}").raise_for_status()


def _wait_for_loopback(server: psutil.Popen, port: int, log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        addresses = {tuple(found.laddr) for found in server.net_connections() if found.status == psutil.CONN_LISTEN}
        if addresses == {("127.0.0.1", port)}:
            return
        if addresses:
            raise RuntimeError(f"Orthanc listens on {addresses}, and not on loopback alone.")
        time.sleep(0.05)
    raise RuntimeError(f"Orthanc did not start:\n{log.read_text()}")


@contextmanager
def running_orthanc(folder: Path, **settings: Any) -> Iterator[Orthanc]:
    """Run an empty server that keeps its files in `folder`. `settings` are added to its configuration."""
    if not _PLUGIN.exists():
        raise RuntimeError("This needs Orthanc and its DICOMweb plug-in. Run 'make orthanc'.")
    preload = folder / "loopback.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", preload, Path(__file__).with_name("loopback.c")], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    configuration = {
        "HttpPort": port,
        "RemoteAccessAllowed": False,
        "DicomServerEnabled": False,
        "AuthenticationEnabled": False,
        "HttpCompressionEnabled": False,
        "StorageDirectory": str(folder / "storage"),
        "IndexDirectory": str(folder / "storage"),
        "SyncStorageArea": False,
        "Plugins": [str(_PLUGIN)],
        "DicomWeb": {"Enable": True},
    }
    (folder / "orthanc.json").write_text(json.dumps(configuration | settings))
    log = folder / "orthanc.log"
    with log.open("wb") as output:
        environment = os.environ | {"LD_PRELOAD": str(preload)}
        server = psutil.Popen([_PROGRAM, folder / "orthanc.json"], env=environment, stdout=output, stderr=output)
    try:
        _wait_for_loopback(server, port, log)
        yield Orthanc(port)
    finally:
        server.kill()
        server.wait()
