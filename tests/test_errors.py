"""Removal of credentials from messages."""

from hypothesis import given
from hypothesis import strategies as st

from rayjob.errors import remove_credentials


@given(st.from_regex(r"[\w%:@!$.~-]{1,20}", fullmatch=True), st.sampled_from(["https", "git+http"]))
def test_credentials_are_removed_from_a_url(login, scheme):
    assert remove_credentials(f"x {scheme}://{login}@host/a@b y") == f"x {scheme}://host/a@b y"


def test_ssh_user_name_is_not_removed():
    assert remove_credentials("ssh://git@host/a") == "ssh://git@host/a"
