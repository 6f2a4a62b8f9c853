import argparse
import json
from collections import Counter
from pathlib import Path

import ray
from textkit import count_phrases


@ray.remote
def count_paragraph(paragraph: str, length: int) -> Counter[str]:
    return count_phrases(paragraph, length)


@ray.remote(runtime_env={"env_vars": {"RAYJOB_ENVIRONMENT": "report"}})
def format_table(rows: list[tuple[str, int]]) -> str:
    from tabulate import tabulate

    return tabulate(rows, headers=["phrase", "count"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the most common phrases of a text.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--phrase", type=int, default=1, help="words in a phrase")
    parser.add_argument("--top", type=int, default=5)
    options = parser.parse_args()

    ray.init("auto", logging_level="warning")
    paragraphs = options.file.read_text("utf-8").split("\n\n")
    count_refs = [count_paragraph.remote(text, options.phrase) for text in paragraphs]
    counts = sum(ray.get(count_refs), Counter())
    print(f"{counts.total()} phrases in {len(paragraphs)} paragraphs, one task each")
    print(ray.get(format_table.remote(counts.most_common(options.top))))
    Path("counts.json").write_text(json.dumps(counts))
