"""What a jail reads from a directory that stands for its cgroup."""

from types import SimpleNamespace

from fleetspec.scheduler.vm import jail as jails


def test_a_vm_is_starved_while_none_of_its_threads_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(jails, "_CGROUPS", tmp_path)
    jail = jails.Jail(SimpleNamespace(jails=tmp_path / "jails"), "vm")
    assert jail.cpu_time() == (0, 0)
    (tmp_path / "vm").mkdir()
    (tmp_path / "vm/cpu.stat").write_text("usage_usec 2500000\nuser_usec 7\nsystem_usec 9\n")
    assert jail.cpu_time() == (2.5, 0)
    (tmp_path / "vm/cpu.pressure").write_text(
        "some avg10=23.26 avg60=21.70 avg300=20.23 total=246730493\n"
        "full avg10=19.68 avg60=18.28 avg300=17.06 total=204500000\n"
    )
    assert jail.cpu_time() == (2.5, 204.5)
