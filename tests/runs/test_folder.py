import json

import numpy as np

from octfl.federation.method import Judgement, State
from octfl.federation.server.checkpoint import Checkpoint, RoundRecord
from octfl.runs.folder import write_progress


def test_the_summary_and_the_metrics_hold_only_what_was_measured(tmp_path):
    confusion = np.array([[3, 1], [1, 3]])
    history = [
        RoundRecord(round=0, seconds=1, missing={}, audit={}, measures={"gain": float("nan")}),
        RoundRecord(round=1, seconds=2, missing={"b": "late"}, audit={}, test=confusion, held_back={"a": confusion}),
    ]
    settings = {"classes": ["A", "B"], "rounds": 5}
    checkpoint = Checkpoint(run="r", method="fedavg", settings=settings, samples={"a": 10, "b": 20}, history=history)
    state = State(judgements={"a": Judgement(verdict="noisy", reason="why", evidence={"sizes": np.arange(2)})})

    write_progress(tmp_path, checkpoint, state, "local")

    summary, line = (json.loads((tmp_path / name).read_text()) for name in ("progress.json", "metrics.jsonl"))
    scores = {"accuracy": 0.75, "macro_f1": 0.75}
    counted = scores | {"samples": 8, "confusion": [[3, 1], [1, 3]]}
    assert summary["test"] == line["test"] == scores
    assert summary["held_back"] == line["held_back"] == {"unflagged": None, "flagged": counted}
    assert summary["sites"]["a"] == {
        **{"samples": 10, "verdict": "noisy", "flagged": True, "edits": 0, "proposals": 0, "suspects": 0},
        **{"reason": "why", "evidence": {"sizes": [0, 1]}, "held_back": counted, "gain": None},
        "score": {
            "basis": "held_back",
            "accuracy": 0.75,
            "samples": 8,
            "withheld": None,
            "confusion": [[3, 1], [1, 3]],
        },
    }
    assert (summary["sites"]["b"]["verdict"], summary["sites"]["b"]["flagged"]) == (None, False)
    assert summary["opening"] == {"edits": {}, "measures": {"gain": None}}
    assert summary["missing"] == [{"round": 1, "site": "b", "reason": "late"}]
    assert not {"closing", "truth"} & summary.keys()
    assert list(line) == ["format", "round", "seconds", "edits", "missing", "test", "held_back"]
