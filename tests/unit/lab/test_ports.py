import socket

import pytest

from fleetspec.lab import vm
from tests.support.ports import free_port


def test_lab_hosts_get_ports_that_the_kernel_does_not_hand_out():
    ports = {port for _, port in vm.endpoints(vm.MAX_HOSTS)}
    assert len(ports) == vm.MAX_HOSTS and max(ports) < 32_768


def test_a_lab_host_gets_no_port_that_is_in_use(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        free = free_port()
        monkeypatch.setattr(vm, "_PORTS", [taken.getsockname()[1], free])
        assert vm.endpoints(2) == [("127.0.0.1", free)]


def test_a_tests_port_stays_reserved_before_and_after_its_server():
    address = ("127.0.0.1", free_port())
    for _ in range(2):
        with socket.socket() as other, pytest.raises(OSError, match="already in use"):
            other.bind(address)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        socket.create_server(address).close()
