import json

import numpy as np

from octfl.audit.proposal import Proposal

WHO = {"by": "A. Tester", "reason": "a test"}
FLAGS = ("--by", WHO["by"], "--reason", WHO["reason"])


def proposal(*labels, **more):
    return Proposal(np.array(labels), "why", {"confidence": np.full(4, 0.9)}, "f" * 64, **more)


def head_of(store, number):
    """What the coordinator would keep of this round."""
    position = {**store.head._asdict(), "round_start": store.round_start.length}
    return {"format": 1, "site": "site", "round": number, **position, "labels": store.hash}


def write_heads(folder, heads):
    (folder / "heads.jsonl").write_text("".join(json.dumps(head) + "\n" for head in heads))
    return folder / "heads.jsonl"
