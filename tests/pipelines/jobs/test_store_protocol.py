"""Publishing to S3, with versions so small that every request can be made to fail."""

import itertools
import uuid
from contextlib import ExitStack, contextmanager, suppress

import pytest

import dask_strata as ds
from dask_strata import published, storage
from dask_strata.pipelines.jobs.errors import JobRunningError
from dask_strata.pipelines.jobs.store import opened

s3_server = pytest.importorskip("s3_server")


@contextmanager
def drafted(url, name):
    """A version that keeps the last one's codes, but for those called `old`, and adds its own."""
    with opened(url) as output, output.drafting([]):
        output.carry("codes", lambda own: own != "old")
        storage.write_file(f"{output.results('codes')}/{name}", name.encode())
        yield output


def publish(url, name):
    with drafted(url, name) as output:
        output.publish([])


def codes(server, url):
    version, _ = published.version_at(server.fs, f"{url[5:]}/current")
    return {server.fs.cat_file(version.path_of(name)).decode() for name in version.entries}


def assert_tidy(server, url):
    """There is nothing but two versions, and what they list."""
    root = url[5:]
    names = published.pointed_at(server.fs, root)[:2]
    versions = [published.Version.load(server.fs, root, name) for name in names]
    listed = {version.path_of(name) for version in versions for name in version.entries}
    pointers = {f"{root}/current", *(f"{root}/versions/{name}" for name in names)}
    assert set(server.fs.find(root)) == listed | pointers


@pytest.mark.slow
@pytest.mark.parametrize("how", ["fails", "lost", "dies"])
def test_whichever_request_goes_wrong_a_whole_version_stands(server, url, how):
    publish(url, "first")
    outcomes = set()
    for number in itertools.count():
        before, name, said = codes(server, url), f"try-{number}", False
        broken = server.break_at(number, how)
        with suppress(ds.StrataError):
            publish(url, name)
            said = True
        server.mend()
        after = codes(server, url)
        assert after == before | {name} or (after == before and not said)
        # Only a run that can no longer reach the store may be unsure.
        assert said == (name in after) or how == "dies"
        outcomes.add(said)
        if not broken:
            break
    assert outcomes == {True, False}
    assert_tidy(server, url)


@pytest.mark.parametrize("first", [False, True])
def test_of_two_runs_only_one_publishes(server, url, first):
    kept = set() if first else {publish(url, "kept") or "kept"}
    with pytest.raises(JobRunningError), drafted(url, "slow") as slow:  # noqa: PT012
        publish(url, "quick")
        slow.publish([])
    assert codes(server, url) == {*kept, "quick"}
    assert_tidy(server, url)


@pytest.mark.parametrize("later_runs_end", [False, True])
def test_a_slow_clean_up_spares_the_runs_that_came_after(server, url, later_runs_end, monkeypatch):
    publish(url, "old")
    with ExitStack() as stack, drafted(url, "a") as slow:
        clean_up, later = slow._remove_all_but, []

        def late(*kept):
            if later_runs_end:
                publish(url, "b")
            later.append(stack.enter_context(drafted(url, "c")))
            if later_runs_end:
                later.pop().publish([])
            clean_up(*kept)

        monkeypatch.setattr(slow, "_remove_all_but", late)
        slow.publish([])
        for output in later:
            output.publish([])
    assert codes(server, url) == ({"a", "b", "c"} if later_runs_end else {"a", "c"})


def test_a_write_that_was_refused_only_on_its_second_try_has_published(server, url):
    publish(url, "old")
    refusal = s3_server.error("PreconditionFailed", 412)
    server.loses = lambda method, path: method == "PUT" and path.endswith("/current") and refusal
    publish(url, "new")
    assert codes(server, url) == {"new"}


def test_a_write_that_arrives_after_its_run_gave_up_finds_its_objects(server, url):
    publish(url, "old")
    server.fails = lambda method, path: method == "PUT" and path.endswith("/current")
    with pytest.raises(OSError, match="unknown whether"), drafted(url, "new") as output:
        output.publish([])
    server.mend()
    server.fs.pipe_file(f"{url}/current", published.pointer([output._name]))
    assert codes(server, url) == {"new"}


@pytest.mark.parametrize("header", ["HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"])
def test_a_store_that_ignores_conditions_is_refused(server, url, header):
    server.ignores = [header]
    with pytest.raises(ValueError, match="honours If-Match"):
        publish(url, "first")
    assert not server.fs.find(url)


def test_other_file_systems_are_refused():
    with pytest.raises(ValueError, match="s3:// store"):
        publish(f"memory://{uuid.uuid4().hex}", "first")


@pytest.mark.parametrize("key", ["current", "current/sketch/manifest.json"])
def test_what_a_job_did_not_write_is_never_replaced_or_removed(server, url, key):
    mine = [f"{url}/{name}" for name in ("versions/notes", "_objects/000001-notes/a")]
    server.fs.pipe(dict.fromkeys([*mine, f"{url}/{key}"], b"mine"))
    with pytest.raises(FileExistsError, match="not the object that a job makes"):
        publish(url, "first")
    server.fs.rm_file(f"{url}/{key}")
    publish(url, "first"), publish(url, "second")
    assert all(map(server.fs.exists, mine))


def test_a_lost_pointer_can_be_put_back(server, url):
    publish(url, "a"), publish(url, "b")
    server.fs.rm_file(f"{url}/current")
    with pytest.raises(FileNotFoundError, match="current is gone") as caught:
        publish(url, "c")
    advised = str(caught.value).partition("Write ")[2].partition(" there")[0]
    server.fs.pipe_file(f"{url}/current", advised.encode())
    publish(url, "c")
    assert codes(server, url) == {"a", "b", "c"}
