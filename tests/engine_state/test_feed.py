"""Publisher and reader together, and the ways in which stores fail under them."""

import errno
import itertools
import os
import shutil

import pytest

from engine_state import periodic
from engine_state.publisher import Publisher
from engine_state.reader import Reader
from engine_state.record import decode
from engine_state.stores import open_store
from tests.engine_state.helpers import record, state, until


@pytest.fixture
def publish(running):
    return lambda uri, name="a": running(Publisher(open_store(uri), lambda: state(engine_id=name), period_s=0.005))


@pytest.fixture
def read(running):
    def read(uri, **options):
        delivered = []
        return running(Reader(open_store(uri), delivered.extend, period_s=0.002, **options)), delivered

    return read


def more_arrive(delivered, name="a"):
    count = len(delivered)
    until(lambda: sum(each == name for each, _ in delivered[count:]) >= 3)


def test_each_record_is_delivered_once_and_stopping_removes_it(uri, publish, read):
    publisher = publish(uri)
    reader, delivered = read(uri)
    more_arrive(delivered)
    publisher.stop()
    until(lambda: not reader.names)
    seqs = [each.seq for _, each in delivered]
    assert seqs == sorted(set(seqs))
    assert seqs[0] > 1


def test_a_leftover_is_never_fresh_even_if_rewritten(uri, publish, read):
    store = open_store(uri)
    store.write("left", record(seq=9))
    publish(uri)
    reader, delivered = read(uri)
    more_arrive(delivered)
    store.write("left", record(seq=9, num_running=7))
    more_arrive(delivered)
    assert reader.names == {"a", "left"}
    assert {name for name, _ in delivered} == {"a"}


@pytest.mark.parametrize("stamp", [lambda n: {"ts": 2e9 + n}, lambda n: {"ts": 60.0 - n}, lambda n: {"seq": 10**6 - n}])
def test_any_change_of_stamp_counts_whatever_the_clock_says(uri, read, stamp):
    store, counter = open_store(uri), itertools.count()
    _, delivered = read(uri)
    until(lambda: store.write("a", record(**stamp(next(counter)))) or delivered)
    assert delivered[0][1].num_waiting == 2


def test_junk_is_parsed_and_counted_once(uri, publish, read, caplog):
    parsed = []
    for name, data in (("x", b"{"), ("y", b"[" * 50_000), ("z", b" " * 70_000)):
        open_store(uri).write(name, data)
    publish(uri)
    reader, delivered = read(uri, parse=lambda data: parsed.append(data) or decode(data))
    more_arrive(delivered)
    assert (reader.junk_records, reader.error, parsed.count(b"{")) == (3, None, 1)
    assert caplog.text.count("ignoring record") == 1


def test_what_changed_during_an_outage_is_not_fresh(tmp_path, read):
    folder, aside = tmp_path / "store", tmp_path / "aside"
    open_store(str(folder)).write("left", record(seq=1))
    reader, delivered = read(str(folder))
    until(lambda: reader.names)
    folder.rename(aside)
    until(lambda: reader.error)
    open_store(str(aside)).write("left", record(seq=2))
    aside.rename(folder)
    until(lambda: reader.error is None)
    assert delivered == []


@pytest.mark.parametrize(("fault", "repair"), [("freeze", "thaw"), ("kill", "start")])
def test_a_redis_outage_gives_one_warning_each_and_heals(redis_server, publish, read, caplog, fault, repair):
    uri = redis_server.uri + "?socket_timeout=0.1"
    publisher, (reader, delivered) = publish(uri), read(uri)
    more_arrive(delivered)
    getattr(redis_server, fault)()
    until(lambda: publisher.error and reader.error)
    getattr(redis_server, repair)()
    more_arrive(delivered)
    until(lambda: not publisher.error and not reader.error)
    assert caplog.text.count("retrying") == 2


def test_a_full_folder_is_retried_quietly_and_leaves_no_drafts(tmp_path, publish, caplog, monkeypatch):
    attempts = []

    def full(*_):
        attempts.append(1)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fchmod", full)
        publisher = publish(str(tmp_path))
        until(lambda: len(attempts) > 5 and not os.listdir(tmp_path))
        assert "No space left" in publisher.error
    until((tmp_path / "a.json").exists)
    assert caplog.text.count("retrying") == 1


def test_an_unusable_then_deleted_folder_heals(tmp_path, publish):
    folder = tmp_path / "store"
    folder.touch()
    publisher = publish(str(folder))
    until(lambda: publisher.error)
    folder.unlink()
    until((folder / "a.json").exists)
    shutil.rmtree(folder, ignore_errors=True)
    until((folder / "a.json").exists)


def test_failing_callbacks_do_not_end_the_threads(tmp_path, running):
    samples, batches = itertools.count(), []

    def sample():
        return state(engine_id="a", num_running=1 // next(samples))

    running(Publisher(open_store(str(tmp_path)), sample, period_s=0.002))
    running(Reader(open_store(str(tmp_path)), lambda batch: batches.append(batch) or batches[3], period_s=0.002))
    until(lambda: len(batches) > 5)


def test_a_tick_that_used_an_hour_of_cpu_is_followed_by_another_at_once(tmp_path, publish, read, monkeypatch):
    """As a watch of pods has, when it breaks after weeks."""
    monkeypatch.setattr(periodic.time, "thread_time", itertools.count(step=3600).__next__)
    monkeypatch.setattr(periodic, "LONGEST_PAUSE_S", 0.01)
    publish(tmp_path.as_uri())
    more_arrive(read(tmp_path.as_uri())[1])
