def test_the_journal_is_bounded(host, host_data):
    size = host_data.get("journal_size", "1G")
    assert host.file("/etc/systemd/journald.conf.d/size.conf").contains(f"SystemMaxUse={size}")
