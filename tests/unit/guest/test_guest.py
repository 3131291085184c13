"""The parts of the guest that run anywhere, and the host's distrust of it."""

import asyncio
import json
import os
import socket
import time

import pytest

from fleetspec.contract import guest
from fleetspec.guest import cooperation, filesystem, sdk
from fleetspec.guest.channel import Channel
from fleetspec.guest.supervisor import Supervisor
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.vm.link import SupervisorLink


@pytest.fixture
def shared(tmp_path, monkeypatch):
    for name in ("holds", "callbacks"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    monkeypatch.setattr(sdk, "DIRECTORY", ".")
    monkeypatch.setattr(sdk, "_listener_pid", None)
    monkeypatch.setattr(sdk, "_callbacks", {"quiesce": [], "after_restore": [], "verify": []})
    return tmp_path.relative_to(tmp_path)


def test_a_hold_lasts_until_its_block_ends_or_it_expires(shared):
    holds = shared / "holds"
    with sdk.hold(30):
        assert cooperation.count_holds(holds) == 1
        os.utime(next(holds.iterdir()), (0, time.time() - 31))
        assert cooperation.count_holds(holds) == 0
    assert list(holds.iterdir()) == []
    (holds / "forever").write_text("inf\n")
    os.utime(holds / "forever", (0, time.time() - cooperation.MAX_HOLD_SECONDS - 1))
    assert cooperation.count_holds(holds) == 0


def test_callbacks_pass_or_give_their_reason(shared):
    sdk.after_restore(lambda: None)
    sdk.verify(lambda: False)
    sdk.quiesce(lambda: 1 / 0)
    said = [
        cooperation.call_back(shared / "callbacks", hook, 30)
        for hook in ("after_restore", "verify", "quiesce")
    ]
    assert said == [
        None,
        "the verify callback failed: it returned False",
        "the quiesce callback failed: ZeroDivisionError: division by zero",
    ]


def test_outside_a_vm_the_sdk_does_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(sdk, "DIRECTORY", str(tmp_path / "absent"))
    with sdk.hold():
        assert (sdk.generation(), sdk.restore_token(), sdk.secret("X")) == (None, None, None)


def test_a_new_image_keeps_only_the_persist_paths(tmp_path):
    root, outside = tmp_path / "upper", tmp_path / "outside"
    for name in ("upper/data/a/b", "upper/var/lib/db/c", "upper/var/log/d", "upper/e", "outside/f"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (root / "home").symlink_to(outside)
    filesystem.keep_only(root, [root / "data", root / "var/lib/db", root / "home/me"])
    assert sorted(path.name for path in root.rglob("*") if not path.is_dir()) == ["b", "c"]
    assert (outside / "f").exists()


def test_a_repeated_call_is_answered_but_not_carried_out_again():
    done = []
    channel = Channel(lambda call: done.append(call["id"]) or len(done), lambda call: False)
    for _ in range(2):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.sendall(b'{"id": "a", "generation": 1, "op": "exec", "args": {}}\n')
            ours.shutdown(socket.SHUT_WR)
            channel._serve(theirs)
            assert json.loads(ours.recv(999)) == {"id": "a", "generation": 1, "result": 1}
    assert done == ["a"]


def test_the_guest_refuses_an_older_generation():
    supervisor = Supervisor()
    supervisor._generation = 5
    with pytest.raises(ValueError, match="generation 4 is older than 5"):
        supervisor.carry_out({"generation": 4, "op": "handover", "args": {}})


def ask_a_guest_that(answers, path):
    """Each answer is made from the call, and sent on a connection of its own."""

    async def scenario():
        link = SupervisorLink(path, os.getuid(), generation=5)
        asking = asyncio.create_task(link.call(guest.CLOCK, guest.Clock(now=0), 30))
        for answer in answers:
            reader, writer = await asyncio.open_unix_connection(path)
            writer.write(answer(json.loads(await reader.readline())) + b"\n")
            writer.write_eof()
            await asyncio.gather(reader.read(), return_exceptions=True)
            writer.close()
        try:
            return await asking
        finally:
            link.close()

    return asyncio.run(scenario())


def reply(**fields):
    return lambda call: json.dumps({"id": call["id"], "generation": 5, **fields}).encode()


def test_the_host_outlasts_garbage_and_ignores_an_older_generation(shared):
    answers = [
        lambda call: b"\xff not json",
        lambda call: b"x" * (guest.MAX_ANSWER_BYTES + 1),
        lambda call: b'{"result":' + b"[" * 100_000,
        reply(generation=4, result={"monotonic": 1}),
        reply(result={"monotonic": 2}),
    ]
    assert ask_a_guest_that(answers, shared / "v.sock").monotonic == 2


@pytest.mark.parametrize(
    ("answer", "said"),
    [(reply(result={"monotonic": "soon"}), "malformed"), (reply(error="a\x1b[2Jb"), r"a \[2Jb")],
)
def test_a_bad_answer_is_a_refusal_in_plain_text(shared, answer, said):
    with pytest.raises(OperationError, match=said):
        ask_a_guest_that([answer], shared / "v.sock")
