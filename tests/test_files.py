import errno
import math
import os
import resource
import stat
from pathlib import Path
from typing import Any

import pytest

from placer.errors import InputError
from placer.files import check_format, check_writable, read_json, read_text, write_atomically, write_json


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(encoding: str, newline: str, tmp_path: Path) -> None:
    file = tmp_path / "ma machine é.toml"
    file.write_text("a = '10 µs'\nb = '2×'\n", encoding=encoding, newline=newline)
    assert read_text(file) == "a = '10 µs'\nb = '2×'\n"


def test_a_tilde_is_the_home_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOME", str(tmp_path))
    write_atomically("~/note", "text")
    assert (tmp_path / "note").read_text() == read_text("~/note") == "text"


def test_what_cannot_be_read_is_refused_with_the_cause(tmp_path: Path) -> None:
    (tmp_path / "binary").write_bytes(b"\x81\x8d\xff")
    cases: list[tuple[Any, str]] = [
        (tmp_path / "absent", "does not exist"),
        (tmp_path, "is a folder"),
        (tmp_path / "binary", "not a text file"),
        (3, "not int"),
    ]
    for path, message in cases:
        with pytest.raises(InputError, match=message):
            read_text(path)


def test_what_cannot_be_written_is_refused_beforehand(tmp_path: Path) -> None:
    (tmp_path / "dangling").symlink_to(tmp_path / "absent" / "plan.json")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    cases: list[tuple[Any, str]] = [
        (tmp_path, "it is a folder"),
        (tmp_path / "dangling", "No such file"),
        (tmp_path / "loop", "symbolic links"),
        (tmp_path / ("x" * 300), "too long"),
        (tmp_path / "a\0b", "null character"),
        (tmp_path / "absent" / "plan.json", "absent does not exist"),
        (None, "not NoneType"),
    ]
    for path, message in cases:
        with pytest.raises(InputError, match=message):
            check_writable(path)


def test_a_folder_that_takes_no_more_bytes_is_refused_beforehand(tmp_path: Path) -> None:
    check_writable(tmp_path / "plan.json")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        with pytest.raises(InputError, match="File too large"):
            check_writable(tmp_path / "plan.json")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_leaves_the_old_file_and_nothing_else(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    def full(_: int) -> None:
        raise OSError(errno.ENOSPC, "No space left on device")

    file = tmp_path / "plan.json"
    file.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        write_atomically(file, "new")
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "old")


def test_writing_through_a_link_keeps_the_link_and_the_files_mode(tmp_path: Path) -> None:
    file, link = tmp_path / "plan.json", tmp_path / "latest.json"
    file.write_text("old")
    file.chmod(0o640)
    link.symlink_to(file)
    write_atomically(link, "new")
    assert link.is_symlink()
    assert (file.read_text(), stat.S_IMODE(file.stat().st_mode)) == ("new", 0o640)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path: Path) -> None:
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_atomically(pipe, "text")
        assert reader.read() == "text"
    assert pipe.is_fifo()


def test_json_is_written_strictly(tmp_path: Path) -> None:
    with pytest.raises(ValueError, match="JSON compliant"):
        write_json(tmp_path / "plan.json", {"step_ms": math.inf})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not valid JSON"),
        pytest.param("[" * 100_000, "is not valid JSON", id="nested"),
        ("{}", "is damaged: it lacks 'size'"),
        ('{"size": "large"}', "is damaged"),
        ("[]", "is damaged"),
    ],
)
def test_damaged_json_is_refused_with_the_files_name(text: str, message: str, tmp_path: Path) -> None:
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(InputError, match=rf"plan\.json {message}"):
        read_json(tmp_path / "plan.json", lambda document: int(document["size"]))


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "some other JSON"),
        ({"format": "placer-graph", "version": 1}, "this is a placer-graph file"),
        ({"format": "placer-plan"}, "None is not a version"),
        ({"format": "placer-plan", "version": 3}, "version 3 of placer-plan, and this release reads up to 2"),
    ],
)
def test_another_format_or_a_newer_version_is_refused(document: Any, message: str) -> None:
    check_format({"format": "placer-plan", "version": 1}, "placer-plan", 2)
    with pytest.raises(InputError, match=message):
        check_format(document, "placer-plan", 2)
