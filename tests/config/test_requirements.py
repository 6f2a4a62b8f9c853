"""Classification of the lines of a requirements file."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement

from rayjob import ConfigError
from rayjob.config.requirements import expand_includes, is_specifier, split_lines

SPECIFIERS = ["a", "a.b[c, d] >=1,<2", "a (==1)", "a; os_name == 'x'", "a @ git+https://h/r#egg=a"]


@pytest.mark.parametrize("line", SPECIFIERS)
def test_pep_508_line_is_a_specifier(line):
    assert Requirement(line).name
    assert is_specifier(line)


@pytest.mark.parametrize(
    "line",
    [
        *("-e .", ".", "./lib", "lib/a", "a-1.tar.gz", "a-1-py3-none-any.whl", "a @ ../lib"),
        *("https://h/a.zip", "git+https://h/r", "a @ https://${TOKEN}@h/a", "a==1 --hash=sha256:0"),
    ],
)
def test_line_that_only_a_requirements_file_allows_is_not_a_specifier(line):
    assert not is_specifier(line)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(SPECIFIERS),
            st.sampled_from(["\n", "\t# c\n", "\n\n  # c \\\n", " \\\n\n", "  \n  "]),
        )
    )
)
def test_comments_and_blank_lines_do_not_change_the_lines(items):
    text = "".join(line + separator for line, separator in items)
    assert split_lines(text) == [line for line, _ in items]


def test_included_file_is_relative_to_the_file_that_names_it(tmp_path):
    (tmp_path / "a b").mkdir()
    (tmp_path / "a b/r.txt").write_bytes(b"\xef\xbb\xbfx\r\n--requirement='base.txt'\r\n")
    (tmp_path / "a b/base.txt").write_text("y")
    assert expand_includes(["-r a b/r.txt", "z"], tmp_path, "") == ["x", "y", "z"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--prefer-binary", "r.txt: the install option `--prefer-binary`"),
        ("--pre torch", "`--pre ...`"),
        ("--proxy me:hunter2@proxy:8080", "`--proxy ...` is not"),
        ("--no-build-isolation", "`--no-build-isolation`"),
        ("--extra-index-url http://h --trusted-host h", "`--trusted-host` is not at the start"),
        ("torch -f wheels", "`-f` is not at the start"),
        ("-r r.txt", "include itself"),
        ("-c missing.txt", "cannot read .*missing.txt"),
        ("-r https://example.invalid/r.txt", "names a URL"),
    ],
)
def test_unsupported_line_is_rejected_by_name(tmp_path, line, expected):
    (tmp_path / "r.txt").write_text(line)
    with pytest.raises(ConfigError, match=expected):
        expand_includes(["-r r.txt"], tmp_path, "")
