"""One address, no leaked key, limits on requests, and an error for each way in which a server can fail."""

import json
import threading
import time
from email.utils import formatdate

import pytest
from click.testing import CliRunner

import stillsame
from deployed.real_servers import free_port
from deployed.stand_ins import listening
from stillsame.backends.servers import http
from stillsame.cli.commands import commands
from stillsame.core import progress

KEY = "made-up-key-0123456789"
MODELS = {"data": [{"id": "tiny", "owned_by": "me"}]}


def plain(route, body, headers):
    """A healthy server that always says the same."""
    top = {" a": -0.5, " b": -1.5, " c": -2.5}
    choice = {"text": " a", "logprobs": {"tokens": [" a"], "top_logprobs": [top]}}
    return {"/v1/models": MODELS, "/v1/completions": {"choices": [choice]}}.get(route)


def failing(reply):
    return lambda route, *rest: reply if route == "/v1/completions" else plain(route, *rest)


def error_of(answer, arguments=""):
    with listening(answer) as address, pytest.raises(stillsame.UsageError) as caught:
        stillsame.compare(address + arguments, address + arguments)
    return str(caught.value)


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(http, "sleep", (seen := []).append)
    return seen


def test_a_healthy_server_is_the_same_as_itself_with_or_without_v1_and_shows_progress():
    bars = []
    with listening(plain) as address, progress.listening(lambda *step: bars.append(step)):
        assert stillsame.compare(address, f"{address}/v1/").verdict == "same"
    assert ("asking the server", 15, 16) in bars


def test_a_refused_connection_is_an_error():
    address = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(stillsame.UsageError, match=f"No connection to {address}.*Start the server"):
        stillsame.compare(address, address)


def test_no_redirect_and_no_proxy_leads_elsewhere(monkeypatch):
    reached = []
    with listening(lambda route, *_: reached.append(route)) as elsewhere:
        for name in ("HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        message = error_of(lambda *_: (307, b"", {"Location": f"{elsewhere}/v1/models"}))
    assert (reached, "no redirect is followed" in message) == ([], True)


def test_a_key_goes_only_from_the_named_variable_to_its_own_side(monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "another-made-up-key")
    seen = set(), set()

    def side(number):
        return listening(lambda *request: seen[number].add(request[2]["Authorization"]) or plain(*request))

    with side(0) as a, side(1) as b:
        assert stillsame.compare(f"{a},api_key_env=MY_KEY", b)
    assert seen == ({f"Bearer {KEY}"}, {None})


def test_a_key_that_the_server_repeats_is_in_no_report_trace_or_error(monkeypatch, tmp_path):
    monkeypatch.setenv("MY_KEY", KEY)

    def repeating(route, body, headers):
        reply = json.dumps(plain(route, body, headers)).replace("tiny", KEY).replace(" a", f" {KEY}")
        return json.loads(reply)

    with listening(repeating) as address, listening(plain) as other:
        report = stillsame.compare(f"{address},api_key_env=MY_KEY", other)
        stillsame.record(f"{address},api_key_env=MY_KEY", None, tmp_path / "trace")
    shown = [
        str(report),
        report.to_html(),
        repr(report.environments),
        repr((tmp_path / "trace").read_bytes()),
    ]
    for reply in (
        (401, {"error": f"{'x' * 190}{KEY}"}, {}),
        (302, b"", {"Location": f"/{KEY}"}),
        (500, KEY, {}),
    ):
        shown.append(error_of(failing(reply), ",api_key_env=MY_KEY"))
    assert "[key]" in shown[2] and "Check the key" in shown[4]
    assert [text for text in shown if KEY[:8] in text] == []


@pytest.mark.parametrize(
    "written",
    ["http://me:{key}@{host}", "http://{host}?key={key}", "http://{host},api_key={key}", "http://{host},{key}",
     "http://{host},api_key_env={key}", "http://{host},api_key_env=made_up_key_0123456789"],
)  # fmt: skip
def test_a_key_in_the_target_is_refused_and_not_repeated(written):
    reached = []
    with (
        listening(lambda route, *_: reached.append(route)) as address,
        pytest.raises(stillsame.UsageError) as caught,
    ):
        stillsame.compare(written.format(key=KEY, host=address.removeprefix("http://")), address)
    assert (reached, "0123456789" in str(caught.value)) == ([], False)


def test_a_busy_server_is_tried_again_when_it_asks(waits):
    busy = [(429, "3"), (503, formatdate(time.time() + 50, usegmt=True)), (503, "soon")]

    def answer(*request):
        status, after = busy.pop(0) if busy else (None, None)
        return (status, {}, {"Retry-After": after}) if status else plain(*request)

    with listening(answer) as address:
        assert stillsame.compare(address, address)
    assert (waits[0], 20 < waits[1] <= 50, waits[2:]) == (3, True, [4])


@pytest.mark.parametrize(("after", "tries"), [("1", http.MOST_RETRIES), ("86400", 0)])
def test_retries_end(waits, after, tries):
    assert "stays busy" in error_of(lambda *_: (429, {}, {"Retry-After": after}))
    assert len(waits) == tries


def test_requests_are_bounded_in_number_size_and_time(monkeypatch):
    monkeypatch.setattr(http, "LARGEST_REPLY", 2**20)
    assert "over 1 MiB" in error_of(failing((200, b" " * 2**21, {})))
    monkeypatch.setattr(http, "MOST_REQUESTS", 20)
    assert "20 requests, the limit" in error_of(plain)
    monkeypatch.setattr(http, "SECONDS_TO_REPLY", 0.2)
    over = threading.Event()
    assert "did not reply" in error_of(lambda *_: over.wait(30) and None)
    over.set()


def _completion(top):
    return {"choices": [{"text": "a", "logprobs": {"tokens": ["a"], "top_logprobs": [top]}}]}


@pytest.mark.parametrize(
    "reply",
    [(200, b"<html>", {}), (200, b"[" * 10**5, {}), [], {"choices": []}, {"choices": [{"text": 7}]},
     _completion({"a": float("nan"), "b": -1}), _completion({"a": "high", "b": -1}), _completion(["a"])],
    ids=range(8),
)  # fmt: skip
def test_a_malformed_reply_is_an_error(reply):
    assert "gave a malformed reply to /v1/completions" in error_of(failing(reply))


def test_other_failures_name_their_remedy():
    assert "broke off" in error_of(failing((200, b"{", {"Content-Length": 100})))
    assert "api_key_env=VARIABLE" in error_of(lambda *_: (401, {}, {}))
    assert "lists no models" in error_of(lambda *_: None)
    assert "Name one" in error_of(lambda route, *_: {"data": [{"id": "x"}, {"id": "y"}]})
    unknown = (404, {"error": {"message": "The model `huge` does not exist."}}, {})
    assert "Check the name" in error_of(
        lambda route, *_: MODELS if route == "/v1/models" else unknown, ",model=huge"
    )
    assert "longer context" in error_of(failing((400, {"message": "maximum context length is 8 tokens"}, {})))


def test_the_commands_record_and_diff_a_server(tmp_path):
    def run(*arguments):
        return CliRunner().invoke(commands, list(map(str, arguments)), standalone_mode=False)

    old, new, prompts = tmp_path / "old", tmp_path / "new", tmp_path / "prompts.txt"
    prompts.write_text("One prompt\nAnd another\n")
    with listening(plain) as address:
        assert "Wrote" in run("record", address, "-o", old, "--inputs", prompts).output
        run("record", address, "-o", new)
        with pytest.raises(stillsame.UsageError, match=r"different prompts.*--inputs old"):
            stillsame.diff(old, new)
        run("record", address, "-o", new, "--inputs", old)
        assert "only compare and record" in str(run("check", address).exception)
    assert stillsame.diff(old, new).verdict == "same"
    stillsame.record(abs, 1.0, new)
    with pytest.raises(stillsame.UsageError, match="new is a trace of a model"):
        stillsame.diff(old, new)
