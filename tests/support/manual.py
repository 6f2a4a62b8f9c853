"""The manual's pages, and the samples in them."""

import re

from support.projects import REPOSITORY


def read_page(name):
    return (REPOSITORY / "docs" / name).read_text()


def extract_samples(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
