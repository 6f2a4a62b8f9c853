"""Trains the model. It saves a checkpoint after each epoch, and resumes from one."""

import argparse
import json
import os
from pathlib import Path

from wordstats.model import compute_loss, create_weights, train_epoch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rate", type=float, default=0.1)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--crash-at", type=int, help="the epoch at which the first attempt fails")
options = parser.parse_args()

checkpoint = Path("model.json")
state = {"epoch": 0, "weights": create_weights()}
if checkpoint.exists():
    state = json.loads(checkpoint.read_text())
    print(f"resuming after epoch {state['epoch']}")

while state["epoch"] < options.epochs:
    state["epoch"] += 1
    if state["epoch"] == options.crash_at and os.environ.get("RAYJOB_ATTEMPT") == "1":
        raise RuntimeError(f"simulated crash in epoch {state['epoch']}")
    train_epoch(state["weights"], options.rate)
    Path("model.tmp").write_text(json.dumps(state))
    Path("model.tmp").replace(checkpoint)

metrics = {"validation": {"loss": compute_loss(state["weights"], "validation")}}
Path("metrics.json").write_text(json.dumps(metrics))
print(metrics)
