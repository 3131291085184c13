"""Counting SSH commands where they arrive: every one of an operator's passes through sudo."""


def ssh_commands_of(lab, host, action):
    def so_far():
        journal = lab.ssh(host, "journalctl --sync; journalctl -q -o cat -t sudo").stdout
        return journal.count("(sudo:session): session opened")

    before = so_far()
    action()
    return so_far() - before
