"""Answers that are kept in the user's cache folder."""

import os

from fastshard.storage.shared import fetched_once


def test_an_answer_is_fetched_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [fetched_once("key", lambda answer=answer: answer) for answer in (b"", b"later")] == [b"", b""]


def test_a_user_without_a_home_gets_no_cache_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", "nowhere")
    assert fetched_once("key", lambda: b"answer") == b"answer" and not os.listdir()
