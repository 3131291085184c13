# Removes all that fleetspec put on a host, unless it holds an instance. Argument: the storage path.
set -e
storage=$1

holds_state() {
    [ -n "$(find "$storage/instances/" "$storage/arriving/" "$storage/superseded/" -mindepth 1 -print -quit 2>/dev/null)" ]
}

# No request may create an instance between the check and the removal.
systemctl stop "$SOCKET_UNIT" "$SCHEDULER_UNIT" 2>/dev/null || true
if holds_state; then
    systemctl start "$SOCKET_UNIT" "$SCHEDULER_UNIT" 2>/dev/null || true
    die "$storage holds agents' state; drain the host or erase them, and run this again"
fi

nft delete table inet fleetspec_firewall 2>/dev/null || true
find /etc/systemd/system -name 'fleetspec-*' -prune -exec rm -rf {} +
rmdir /etc/systemd/system/nftables.service.d 2>/dev/null || true
systemctl daemon-reload
systemctl stop 'fleetspec-*'
systemctl reset-failed 'fleetspec-*'

if [ -d "$storage/" ]; then
    # `artifacts` goes last, since it marks the directory as ours if this is interrupted.
    find "$storage/" -mindepth 1 -maxdepth 1 ! -name lost+found ! -name artifacts \
        -exec rm -rf --one-file-system {} +
    rm -rf "$storage/artifacts"
    rmdir "$storage" 2>/dev/null || true  # A mount point or a link stays.
fi
rm -rf "$CONFIG_ROOT" "$FIREWALL_RULES"* /var/cache/fleetspec /run/fleetspec /run/fleetspec-*
