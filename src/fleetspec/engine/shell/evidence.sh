# Prints one part of a bug report, and changes nothing. Arguments: the part and the storage path.
storage=$2

show() {
    echo "## $*"
    timeout 20 "$@" 2>&1
    echo
}

case $1 in
    facts)
        show date -u
        show uptime
        show uname -srvm
        show grep -E '^(PRETTY_NAME|VERSION_ID)=' /etc/os-release
        show systemd-detect-virt
        show lscpu
        show grep -m 1 microcode /proc/cpuinfo
        # Other parameters, such as those of a network boot, can hold a password.
        show grep -oE '\b(nosmt|mitigations|kvm[_a-z]*\.|cgroup|systemd\.unified|clocksource|tsc)[^ ]*' /proc/cmdline
        show grep -rs '' /sys/module/kvm/parameters /sys/module/kvm_{intel,amd}/parameters
        show grep -s '' /sys/devices/system/clocksource/*/current_clocksource /proc/pressure/{cpu,io,memory}
        show ls -l /dev/kvm /dev/net/tun
        show cat /proc/meminfo /proc/swaps
        show findmnt -o TARGET,FSTYPE,SIZE,AVAIL,VFS-OPTIONS -T "$storage"
        show df -i "$storage"
        # shellcheck disable=SC2086  # It is a list of words.
        show dpkg-query -W $PACKAGES systemd 'linux-image-*'
        show readlink "$CURRENT" "$PREVIOUS"
        show ls "$storage/artifacts" "$storage/templates"
        show grep -s '' "/sys/fs/cgroup/$VMS_CGROUP"/{memory.current,memory.events,pids.current}
        ;;
    units)
        # A unit's environment and its drop-ins can hold secrets, so these are only named.
        systemctl show --all 'fleetspec-*' -p Id,LoadState,ActiveState,SubState,Result,NRestarts \
            -p ExecMainStatus,ActiveEnterTimestamp,MemoryCurrent,TasksCurrent,DropInPaths
        ;;
    journal) journalctl --no-pager --utc -q -o short-iso-precise -n 3000 -u "$SCHEDULER_UNIT" -u "$INGRESS_UNIT" ;;
    kernel)
        # A firewall logs the addresses of callers.
        set -o pipefail
        journalctl --no-pager --utc -q -o short-iso -n 500 -p warning _TRANSPORT=kernel | sed '/ SRC=/d'
        ;;
esac
