"""Scores a trained model on the test set."""

import json
from pathlib import Path

from wordstats.model import compute_loss

loss = compute_loss(json.loads(Path("model.json").read_text())["weights"], "test")
Path("score.json").write_text(json.dumps({"loss": loss}))
print(f"test loss: {loss:.2f}")
