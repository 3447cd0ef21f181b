"""Secrets stay out of messages."""

import pickle

import pytest

from fastshard.errors import DecodingError, ShardError, redacted

SECRETS = [
    "https://host/a.tar?X-Amz-Signature=SECRET&x=1",
    "https://host/a.tar?who=a@b&sig=it's-SECRET",
    "https://SECRET@host/a.tar",
    "https://me:SECRET@host:8080/a.tar?mail=a@b&sig=SECRET",
    "https://me:SECRET@SECRET/SECRET@host/a.tar",
    "https://me@corp.com:SECRET/SECRET@host/a.tar",
    "s3://me:12/SECRET@bucket/a.tar",
    "pipe:curl -u me:SECRET https://host/a.tar",
    "pipe:curl -fsSLume:SECRET https://host/a.tar",
    "pipe:curl -u 'me:a SECRET' https://host/a.tar",
    "pipe:curl --user me:a/SECRET --proxy-user=me:SECRET https://host/a.tar",
    "pipe:curl -H 'Authorization: Bearer SECRET' https://host/a.tar",
    'pipe:curl -H "X-Api-Key: SECRET" -H X-Own:SECRET --header "X-Own: SECRET" https://host/a.tar',
    "pipe:curl -H Authorization:Bearer\\ SECRET https://host/a.tar",
    "pipe:curl -b id=SECRET --oauth2-bearer SECRET 'https://host/a.tar?sig=SECRET' | cat",
    "pipe:curl me:SECRET@host/a.tar?sig=SECRET",
    "pipe:wget --password=SECRET --http-password 'a SECRET' -O- https://host/a.tar",
    "pipe:HF_TOKEN=SECRET T='a SECRET' my_password=SECRET fetch a.tar",
    "pipe:sshpass -p SECRET ssh host cat a.tar",
    "pipe:ssh host \"curl -u me:SECRET -H 'X-Token: SECRET' https://host/a.tar\"",
]


@pytest.mark.parametrize("url", SECRETS)
def test_a_secret_goes_and_the_name_stays(url):
    shown = redacted(url)
    assert "SECRET" not in shown
    assert "a.tar" in shown
    assert redacted(shown) == shown
    for error in ShardError(url, 0, f"no answer from {url}"), DecodingError(url, "key", "jpg"):
        copy = pickle.loads(pickle.dumps(error))
        assert (copy.url, str(copy)) == (url, str(error))
        assert "SECRET" not in f"{error} {error!r} {error.args} {copy.args}"


def test_a_password_with_a_question_mark_or_a_query_quoted_alone_goes_too():
    assert "SECRET" not in redacted("https://me:SECRET?SECRET@host/a.tar")
    assert "SECRET" not in str(ShardError("https://host/a.tar?sig=SECRET", 0, "gave up on /a.tar?sig=SECRET"))


@pytest.mark.parametrize(
    "url",
    [
        "/data/what?/me@home:1/TOKEN=1/a.tar?b=c",
        "file:///data/what?/me@home/a.tar",
        "hf://datasets/me/set@main/a.tar",
        "http://127.0.0.1:8080/v@2/a.tar",
        "http://[::1]:8080/v@2/a.tar",
        "pipe:aws s3 cp --no-sign-request s3://bucket/a.tar - | zstd -d",
        "pipe:curl -s -L -f http://host:80/a.tar",
        "pipe:ssh me@host dd if=a.tar",
    ],
)
def test_what_holds_no_secret_stays_whole(url):
    assert redacted(url) == url
