# A fleet of one host and one agent. `fleetspec validate` checks it, and
# `fleetspec schema` describes every key.
version: 1
name: NAME    # snapshots are bound to this name, so choose it before the first apply

ssh:
  user: root    # or a user with passwordless sudo

hosts:
  kvm-1:
    # Put your server here. It needs /dev/kvm, and its key in ~/.ssh/known_hosts.
    address: kvm-1.example.com
    capacity: {vcpus: 4, memory: 16GiB, disk: 200GiB}

images:
  notes:
    debian:
      packages: [python3]
      copy: {./notes: /app}    # paths start at this directory
    command: [python3, /app/agent.py]    # anything that serves HTTP on port 8080

tenants:
  demo:
    # Seals this tenant's snapshots. Keep a copy: they cannot be read without it.
    key: {file: secrets/demo/key}
    agents:
      notes:    # after `fleetspec apply`: fleetspec agent call demo/notes / --data hello
        image: notes
        memory: 256MiB
        suspend: interactive    # built in: sleeps after 30s idle
