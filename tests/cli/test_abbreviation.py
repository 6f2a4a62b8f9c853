import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayjob.cli.abbreviation import abbreviate_texts


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("python train.py --epochs 100 --lr {} --batch 64", "python train.py … --lr {} …"),
        ("python train.py --data /mnt/shared/data/{}/train", "python train.py …/{}/…"),
        ("python train.py " + "x" * 40 + "{}", "…" + "x" * 26 + "{}"),
        ("python {}", "python {}"),
    ],
)
def test_differing_part_is_retained(template, expected):
    values = ["0.1", "0.2"]
    texts = [template.format(value) for value in values]
    assert abbreviate_texts(texts, 30) == [expected.format(value) for value in values]


def test_swapped_arguments_are_retained():
    texts = ["python scripts/train.py 1 2 fast", "python scripts/train.py 2 1 fast"]
    assert abbreviate_texts(texts, 15) == ["python … 1 2 …", "python … 2 1 …"]


@given(st.lists(st.text("ab- /,=", max_size=40), max_size=5), st.integers(2, 30))
def test_only_texts_that_exceed_the_width_are_shortened(texts, width):
    for text, abbreviation in zip(texts, abbreviate_texts(texts, width), strict=True):
        assert len(abbreviation) <= width
        assert abbreviation == text if len(text) <= width else "…" in abbreviation


@given(st.lists(st.text("abc", min_size=1, max_size=12), max_size=20), st.integers(0, 20))
def test_one_differing_word_is_visible_at_any_index(words, index):
    values = ["1", "2", "3"]
    texts = [" ".join([*words[:index], value, *words[index:]]) for value in values]
    for value, abbreviation in zip(values, abbreviate_texts(texts, 10), strict=True):
        assert value in abbreviation
