import os
import socket
import subprocess
import sys

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from octfl.models import sources


@pytest.mark.slow
def test_weights_that_were_downloaded_once_are_read_without_a_call_to_the_hub(tmp_path):
    sources.download(sources.RESNET18, "")
    program = "from octfl.models import sources; sources.download(sources.RESNET18, '')"

    with socket.create_server(("127.0.0.1", 0)) as hub:
        endpoint = f"http://127.0.0.1:{hub.getsockname()[1]}"
        changes = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": HF_HUB_CACHE}
        subprocess.run([sys.executable, "-c", program], env=os.environ | changes, check=True)

        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
