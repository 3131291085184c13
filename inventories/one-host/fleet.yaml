# One rented server with one agent. To try it, put in your server's address and make the key.
# This command never replaces a key. Keep a copy: snapshots cannot be read without it.
#   (umask 077; set -C; mkdir -p secrets; openssl rand -hex 32 > secrets/home-key)
version: 1
name: one-host

hosts:
  kvm-1:
    address: 192.0.2.10
    ssh: {user: root}
    capacity: {vcpus: 8, memory: 32GiB, disk: 400GiB}

images:
  site:
    debian: {packages: [busybox], copy: {./site: /srv/site}}
    command: [busybox, httpd, -f, -p, "8080", -h, /srv/site]

tenants:
  home:
    key: {file: secrets/home-key}
    agents:
      site: {image: site, snapshots: daily}
