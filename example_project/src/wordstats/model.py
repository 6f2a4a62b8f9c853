"""A model that predicts each letter of a text from the one before it."""

import math
from itertools import pairwise
from pathlib import Path

ALPHABET = " abcdefghijklmnopqrstuvwxyz"
Weights = list[list[float]]


def create_weights() -> Weights:
    return [[0.0] * len(ALPHABET) for _ in ALPHABET]


def read_pairs(split: str) -> list[tuple[int, int]]:
    return list(pairwise(map(ALPHABET.index, Path(f"splits/{split}.txt").read_text())))


def predict_letter(weights: Weights, previous: int) -> list[float]:
    scores = [math.exp(weight) for weight in weights[previous]]
    total = sum(scores)
    return [score / total for score in scores]


def train_epoch(weights: Weights, rate: float) -> None:
    for previous, actual in read_pairs("train"):
        for letter, probability in enumerate(predict_letter(weights, previous)):
            weights[previous][letter] -= rate * (probability - (letter == actual))


def compute_loss(weights: Weights, split: str) -> float:
    pairs = read_pairs(split)
    return -sum(math.log(predict_letter(weights, a)[b]) for a, b in pairs) / len(pairs)
