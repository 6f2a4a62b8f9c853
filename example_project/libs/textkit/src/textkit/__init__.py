import re
from collections import Counter


def count_phrases(text: str, length: int) -> Counter[str]:
    """Count the runs of `length` words within each sentence."""
    counts: Counter[str] = Counter()
    for sentence in re.split(r"[.!?]", text.lower()):
        words = re.findall(r"[a-z']+", sentence)
        counts.update(" ".join(words[i : i + length]) for i in range(len(words) - length + 1))
    return counts
