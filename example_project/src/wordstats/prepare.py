"""Splits the words of a text into a training, a validation and a test set."""

import re
import sys
from pathlib import Path

words = re.findall(r"[a-z]+", Path(sys.argv[1]).read_text("utf-8").lower())
splits = {"validation": words[0::5], "test": words[1::5]}
splits["train"] = [word for index, word in enumerate(words) if index % 5 > 1]

Path("splits").mkdir(exist_ok=True)
for name, split in splits.items():
    Path(f"splits/{name}.txt").write_text(" ".join(split))
    print(f"{name}: {len(split)} words")
