"""The contract that every transport keeps."""

import asyncio
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pytest

from baton.request.errors import SetupError
from baton.wire import Lost, PeerLost, WireError, create_transport, encode, wait
from tests.support.servers import wait_for

KIB = 1024


class Item(msgspec.Struct, array_like=True, tag=True):
    number: int
    data: np.ndarray | None = None


@pytest.fixture(params=["zmq", "queue"])
def name(request):
    return request.param


@pytest.fixture
def transport(name):
    return create_transport(name, max_backlog=256 * KIB, max_message=8192 * KIB)


@pytest.fixture
def address(tmp_path_factory):
    return f"ipc://{tmp_path_factory.mktemp('w')}/s"


@pytest.fixture
def listener(transport, address):
    with transport.listen(address, Item) as listener:
        yield listener


def take(end, count):
    items = []
    while len(items) < count:
        new = end.receive(60)
        assert new, "nothing arrived"
        items += new
    return items


def numbers(items):
    return [item.number for item in items]


def assert_serves(transport, listener):
    with transport.connect(listener.address, Item) as connection:
        connection.send([Item(1)])
        [(peer, item)] = take(listener, 1)
        listener.send(peer, [Item(item.number + 1)])
        assert numbers(take(connection, 1)) == [2]
    assert take(listener, 1) == [(peer, Lost("it closed the connection"))]


def test_names_select_classes():
    assert [type(create_transport(name)).__name__ for name in ("zmq", "queue")] == ["ZmqTransport", "QueueTransport"]
    with pytest.raises(SetupError, match="unknown transport 'smoke'; choose from zmq, queue"):
        create_transport("smoke")


def test_many_peers_lose_nothing_and_keep_their_order(transport, listener):
    """More messages than ZeroMQ's default high-water mark, sent before any is read."""

    def talk(first):
        with transport.connect(listener.address, Item, timeout=60) as connection:
            for number in range(first, first + 1500):
                connection.send([Item(number)])
            return numbers(take(connection, 1500)) == list(range(first, first + 1500))

    with ThreadPoolExecutor(3) as pool:
        talks = pool.map(talk, [0, 10_000, 20_000])
        for peer, item in take(listener, 4500):
            listener.send(peer, [item])
        assert all(talks)


def test_large_arrays_arrive_whole_and_writable(transport, listener):
    data = np.random.default_rng(0).random(500_000)
    with transport.connect(listener.address, Item) as connection:
        connection.send([Item(0, data), Item(1, data[:100])])
        (_, large), (_, small) = listener.receive(60)  # one message, so they come together
    assert np.array_equal(large.data, data) and np.array_equal(small.data, data[:100])
    assert large.data.flags.writeable


def test_a_connection_can_send_before_anything_listens(transport, address):
    with transport.connect(address, Item, timeout=None) as connection:
        connection.send([Item(5)])
        with transport.listen(address, Item) as listener:
            assert take(listener, 1)[0][1].number == 5


def test_nobody_listening_is_an_error_not_a_hang(transport, address):
    with transport.connect(address, Item, timeout=0.05) as connection, pytest.raises(PeerLost, match="nothing answers"):
        connection.receive()


def test_a_sender_has_no_room_until_the_listener_reads(transport, listener):
    item = Item(0, np.zeros(100 * KIB, np.uint8))
    with transport.connect(listener.address, Item, timeout=60) as connection:
        for _ in range(3):
            connection.send([item])
        assert not connection.has_room
        sender = threading.Thread(target=connection.send, args=([item],))
        sender.start()
        sender.join(0.1)
        assert sender.is_alive()
        assert len(take(listener, 4)) == 4
        sender.join()


def test_a_peer_that_stops_reading_is_dropped_and_told(transport, listener):
    with transport.connect(listener.address, Item) as stalled:
        stalled.send([Item(0)])
        [(peer, _)] = take(listener, 1)
        for number in range(100):
            listener.send(peer, [Item(number, np.zeros(100 * KIB, np.uint8))])
        assert listener.receive(0) == [(peer, Lost("it left more than 262144 bytes unread"))]
        assert numbers(take(stalled, 3)) == [0, 1, 2]
        with pytest.raises(PeerLost, match="dropped: it left more than"):
            stalled.receive(60)
    assert_serves(transport, listener)


def test_a_peer_that_reads_is_never_dropped(transport, listener):
    with transport.connect(listener.address, Item) as connection:
        connection.send([Item(0)])
        [(peer, _)] = take(listener, 1)
        for number in range(30):
            listener.send(peer, [Item(number, np.zeros(100 * KIB, np.uint8))])
            assert numbers(take(connection, 1)) == [number]
            while listener.backlog(peer):
                assert listener.receive(0.001) == []


def peer_process(name, address, code):
    program = f"from baton.wire import *; import typing, time; t = create_transport({name!r}); a = {address!r}\n{code}"
    return subprocess.Popen([sys.executable, "-c", program])


def test_a_killed_client_is_reported(name, transport, listener):
    code = "c = t.connect(a, typing.Any); c.send([['Item', 7]]); time.sleep(300)"
    with peer_process(name, listener.address, code) as client:
        [(peer, item)] = take(listener, 1)
        client.kill()
    assert item.number == 7
    assert take(listener, 1) == [(peer, Lost("its connection closed"))]
    assert listener.peers == []
    assert_serves(transport, listener)


async def test_a_killed_listener_is_reported_and_its_address_works_again(name, transport, address):
    code = "l = t.listen(a, typing.Any)\nwhile True:\n for peer, item in l.receive(): l.send(peer, [item])"
    for number in range(2):
        heard = asyncio.Queue()
        with peer_process(name, address, code) as server:
            try:
                connection = await transport.open(address, Item, heard.put_nowait, heard.put_nowait, timeout=60)
                await connection.send([Item(number)])
                assert numbers(await heard.get()) == [number]
            finally:
                server.kill()
        assert isinstance(await heard.get(), PeerLost)
        with pytest.raises(PeerLost, match="the other end is gone"):
            await connection.send([Item(0)])


def test_last_messages_come_before_the_loss(transport, listener):
    with transport.connect(listener.address, Item) as connection:
        connection.send([Item(0)])
        [(peer, _)] = take(listener, 1)
        for number in range(200):
            listener.send(peer, [Item(number)])
        listener.close()
        assert numbers(take(connection, 200)) == list(range(200))
        with pytest.raises(PeerLost):
            connection.receive(60)


async def test_the_asyncio_end_waits_for_room_and_misses_no_reply(transport, listener):
    def echo():
        while not isinstance((messages := listener.receive())[-1][1], Lost):
            for peer, item in messages:
                listener.send(peer, [Item(item.number)])

    echoing = asyncio.create_task(asyncio.to_thread(echo))
    heard, finished = [], asyncio.Event()

    def on_items(items):
        heard.extend(items)
        if len(heard) == 500:
            finished.set()

    connection = await transport.open(listener.address, Item, on_items, heard.append, timeout=60)
    for number in range(500):
        await connection.send([Item(number, np.zeros(20 * KIB, np.uint8))])
    await finished.wait()
    connection.close()
    await echoing
    assert numbers(heard) == list(range(500))


def test_a_removed_socket_comes_back_with_its_folder_and_peers_stay(transport, listener):
    folder = Path(listener.address.removeprefix("ipc://")).parent
    with transport.connect(listener.address, Item) as old:
        old.send([Item(1)])
        take(listener, 1)
        shutil.rmtree(folder)
        assert listener.receive(0.3) == []
        folder.mkdir()
        with transport.connect(listener.address, Item, timeout=None) as new:
            new.send([Item(2)])
            old.send([Item(3)])
            assert sorted(item.number for _, item in take(listener, 2)) == [2, 3]


def test_wake_ends_one_receive(listener):
    threading.Timer(0.01, listener.wake).start()
    assert listener.receive() == []
    wait([listener], 0)
    assert listener.due() > 0


def test_an_oversized_message_is_refused_at_both_ends(name, transport, listener):
    item = Item(0, np.zeros(9000 * KIB, np.uint8))
    with transport.connect(listener.address, Item) as connection, pytest.raises(WireError, match="over the limit"):
        connection.send([item])
    with create_transport(name).connect(listener.address, Item) as generous:
        generous.send([item])
        wait_for(lambda: any("over the limit of 8388608" in lost.reason for _, lost in listener.receive(0)))
        with pytest.raises(PeerLost, match="over the limit of 8388608"):
            generous.receive(60)


def damaged_messages():
    header, frame = map(bytes, encode([["Item", 1, np.arange(100)]]))
    yield encode([["Item", "one"]]), "Expected `int`, got `str`"
    yield encode([["Other", 1]]), "Invalid value 'Other'"
    yield encode([["Item", 1, print]], allow_pickle=True), "pickle"
    yield [header], "frame 1 is missing"
    yield [header, frame[:-1]], "799 bytes"
    yield [header[:9]], "truncated"
    yield [b""], "truncated"
    yield [b"\xc1junk"], "cannot decode"
    rng = random.Random(0)
    for _ in range(10):
        yield [rng.randbytes(rng.randrange(1, 99)) for _ in range(rng.randint(1, 3))], "cannot decode|message holds"


def test_a_bad_message_ends_only_its_connection(transport, listener):
    with transport.connect(listener.address, Item) as bystander:
        for frames, words in damaged_messages():
            with transport.connect(listener.address, Item) as connection:
                connection._socket.send(b"", frames)
                [(_, lost)] = take(listener, 1)
                with pytest.raises(PeerLost, match=words) as error:
                    connection.receive(60)
                assert lost.reason in str(error.value)
        bystander.send([Item(3)])
        assert take(listener, 1)[0][1].number == 3


def test_a_mistyped_reply_is_an_error_at_both_ends(transport, listener):
    with transport.connect(listener.address, Item) as connection:
        connection.send([Item(0)])
        [(peer, _)] = take(listener, 1)
        listener.send(peer, [Item("one")])
        with pytest.raises(PeerLost, match="Expected `int`, got `str`"):
            connection.receive(60)
        assert "Expected `int`" in take(listener, 1)[0][1].reason


@pytest.mark.parametrize("encrypt", [True, False])
def test_over_tcp_only_the_same_key_gets_in(encrypt):
    transport = create_transport(key="right", encrypt=encrypt)
    with transport.listen("tcp://localhost:0", Item) as listener:
        for key in ("wrong", None):
            with create_transport(key=key, encrypt=encrypt).connect(listener.address, Item, timeout=60) as stranger:
                stranger.send([Item(0)])
                with pytest.raises(PeerLost, match="cluster key"):
                    while True:
                        assert listener.receive(0.01) == stranger.receive(0) == []
        assert_serves(transport, listener)


def test_unusable_addresses_are_named():
    with pytest.raises(SetupError, match="needs a cluster key"):
        create_transport().listen("tcp://0.0.0.0:0", Item)
    with pytest.raises(SetupError, match="is not an address like"):
        create_transport().connect("localhost:80", Item)
    with pytest.raises(SetupError, match="stays on one machine"):
        create_transport("queue").listen("tcp://127.0.0.1:0", Item)
    with create_transport().listen("tcp://127.0.0.1:0", Item) as first, pytest.raises(SetupError, match="in use"):
        create_transport().listen(first.address, Item)
