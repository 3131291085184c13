# The optional host firewall. The first argument names the function to run.
set -e -o pipefail
candidate=/run/fleetspec-firewall.nft
timer=fleetspec-firewall-undo

listing() {
    nft --stateless list table inet fleetspec_firewall | sha256sum
}

# sudo hides SSH_CONNECTION from its command, so this looks in the ancestors too.
connection() {
    local process=$$
    while [ "$process" -gt 1 ]; do
        tr '\0' '\n' <"/proc/$process/environ" | sed -n 's/^SSH_CONNECTION=//p' | grep . && return
        process=$(sed -n 's/^PPid:\s*//p' "/proc/$process/status")
    done
    die "cannot tell the port of this SSH connection"
}

access() {
    local found address port device
    found=$(connection)
    read -r _ _ address port <<<"$found"
    echo "port $port"
    sshd -T 2>/dev/null | sed -n 's/^listenaddress .*:\([0-9]*\).*/port \1/p' || true
    for device in $(ip -o address show to "${address%\%*}" | cut -d ' ' -f 2); do
        # This is the link type of WireGuard and of tun devices.
        [ "$(cat "/sys/class/net/$device/type" 2>/dev/null)" != 65534 ] || echo "tunnel $device"
    done
    ss -Hlun | sed -nE 's/^(\S+\s+){3}\S*:([0-9]+)\s.*/udp \2/p'
}

digest() {
    if systemctl --quiet is-enabled "$FIREWALL_UNIT" && [ "$(listing)" = "$(<"$FIREWALL_RULES.listed")" ]; then
        sha256sum "$FIREWALL_RULES"
    fi 2>/dev/null
}

# Loads standard input. Unless `keep` follows, the host undoes that by itself.
try() {
    upload >"$candidate"
    nft --check --file "$candidate"
    systemctl stop "$timer.timer" 2>/dev/null || true
    printf '%s\n' "$BASH_EXECUTION_STRING" >"$candidate.sh"
    systemd-run --quiet --collect --unit "$timer" --on-active "$PATIENCE" \
        --timer-property AccuracySec=1s /bin/bash "$candidate.sh" undo
    nft --file "$candidate"
}

undo() {
    rm -f "$candidate" "$candidate.sh"
    if [ -e "$FIREWALL_RULES" ]; then
        nft --file "$FIREWALL_RULES"
    else
        nft 'table inet fleetspec_firewall; delete table inet fleetspec_firewall'
    fi
    systemctl stop "$timer.timer" 2>/dev/null || true
}

keep() {
    systemctl stop "$timer.timer" 2>/dev/null || true
    [ -e "$candidate" ] || die "the host has undone the new rules; apply again"
    install -m 644 "$candidate" "$FIREWALL_RULES.new"
    sync "$FIREWALL_RULES.new"
    mv -T "$FIREWALL_RULES.new" "$FIREWALL_RULES"
    rm -f "$candidate" "$candidate.sh"
    listing >"$FIREWALL_RULES.listed"
    # Debian's own nftables.service flushes every table when it starts, reloads or stops.
    printf '%s\n' '[Service]' {ExecStartPost,ExecReload,ExecStopPost}"=/usr/sbin/nft --file $FIREWALL_RULES" |
        install -D -m 644 /dev/stdin /etc/systemd/system/nftables.service.d/fleetspec-firewall.conf
    install -m 644 /dev/stdin "/etc/systemd/system/$FIREWALL_UNIT" <<END
[Unit]
Description=fleetspec host firewall
DefaultDependencies=no
Wants=network-pre.target
Before=network-pre.target
After=local-fs.target

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/usr/sbin/nft --file $FIREWALL_RULES

[Install]
WantedBy=sysinit.target
END
    systemctl --quiet enable --now "$FIREWALL_UNIT"
    sync -f /etc/systemd/system
}

"$@"
