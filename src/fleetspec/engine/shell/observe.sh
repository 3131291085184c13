# Everything that a plan needs to know, without Python on a bare host, and changing nothing.
# Arguments: the storage path, then the wanted artifacts. Prints `name value` lines.
storage=$1
shift

say() { printf '%s %s\n' "$1" "${2//$'\n'/ }"; }
first_line() { local line; read -r line <"$2" && say "$1" "$line"; }
packed() { printf '%s ' "$1"; gzip -1 | base64 -w0; echo; }

machine() {
    # shellcheck source=/dev/null
    say system "$(. /etc/os-release && echo "$ID $VERSION_ID")"
    say architecture "$(uname -m)"
    say now "$EPOCHSECONDS"
    [ -d /run/systemd/system ] && say systemd yes
    [ -f /sys/fs/cgroup/cgroup.controllers ] && say controllers "$(</sys/fs/cgroup/cgroup.controllers)"
    [ -c /dev/kvm ] && (: <>/dev/kvm) && say kvm yes
    [ -c /dev/net/tun ] && say tun yes
    [ -f /etc/ssh/lab_authorized_keys ] && say lab yes
    grep -qwE 'vmx|svm' /proc/cpuinfo && say virtualisation yes
    first_line smt /sys/devices/system/cpu/smt/active
    # shellcheck disable=SC2086  # It is a list of words.
    dpkg-query -W -f 'package ${db:Status-Status} ${Package}\n' $PACKAGES
}

tuning() {
    local file state
    first_line kernel /proc/sys/kernel/osrelease
    first_line nx_huge_pages /sys/module/kvm/parameters/nx_huge_pages
    say cgroup_options "$(findmnt -rn -o OPTIONS -M /sys/fs/cgroup | tail -n 1)"
    grep -qw hypervisor /proc/cpuinfo && say virtual yes
    for file in /sys/devices/system/cpu/vulnerabilities/*; do
        read -r state <"$file" && say cpu_flaw "${file##*/} $state"
    done
}

volume() {
    local nearest=$storage type options device
    until [ -e "$nearest" ]; do nearest=$(dirname "$nearest"); done
    [ -d "$nearest" ] || say in_the_way "$nearest"
    read -r type options device < <(findmnt -rnv -o FSTYPE,OPTIONS,SOURCE -T "$nearest" | tail -n 1)
    say filesystem "$type"
    findmnt --fstab -M "$storage" >/dev/null && ! findmnt -M "$storage" >/dev/null && say unmounted yes
    say mount_options "$options"
    say free "$(stat -f -c '%a %S' "$nearest")"
    # The last byte of the superblock's read-only features. Trying a reflink would write.
    [ "$type" = xfs ] && [ -b "$device" ] && say xfs_features "$(od -An -tu1 -j215 -N1 "$device")"
    [ -d "$storage/artifacts" ] ||
        say foreign "$(find "$storage/" -mindepth 1 -maxdepth 1 ! -name lost+found -print -quit)"
    stat -L -c 'directory %a %u:%g %n' "$CONFIG_ROOT" "$RELEASES" "$storage" "$storage/artifacts"
}

contents() {
    first_line storage_id "$storage/storage-id"
    [ -d "$storage/instances" ] && say has_served yes
    say an_instance "$(find "$storage/instances/" -mindepth 1 -maxdepth 1 -print -quit)"
    packed handovers <"$storage/handovers.json"
    packed earlier_lifetimes <"$storage/earlier-lifetimes.json"
}

artifact() (
    cd "$storage/artifacts/$1" || exit
    if is_intact; then say artifact "intact $1"; else say artifact "damaged $1"; fi
)

keyed_digests() {
    /usr/bin/python3 -IS -c '
import hmac, os, sys
key = open(sys.argv[1], "rb").read()
for directory, _, names in os.walk(b"./secrets"):
    for path in (directory + b"/" + name for name in names):
        if os.path.isfile(path):
            digest = hmac.new(key, path[2:] + b"\0" + open(path, "rb").read(), "sha256")
            sys.stdout.buffer.write(digest.hexdigest().encode() + b"  " + path + b"\0")
' "$DIGEST_KEY"
}

release() (
    { cat "$CURRENT/$APPLIED" || cat "$PREVIOUS/$APPLIED"; } | packed applied
    { cat "$CURRENT/$MANIFEST" || cat "$PREVIOUS/$MANIFEST"; } | packed manifest
    [ -e "$PREVIOUS/secrets" ] && say previous_secrets yes
    cd "$CURRENT/" || exit
    say release "$(readlink "$CURRENT" || echo "$CURRENT")"
    [ -f "$APPLIED" ] && say confirmed yes
    packed digest_key <"$DIGEST_KEY"
    packed config <"$HOST_FILE"
    {
        find . -printf '%y %m %U:%G %P\0'
        [ -L secrets ] && find secrets/ -printf '%y %m %U:%G %p\0'
    } | packed entries
    { find . -type f ! -path './secrets/*' -exec sha256sum -z {} +; keyed_digests; } | packed digests
    find agents -type f -name "$AGENT_FILE" -exec grep -ahz '' {} + | packed agents
)

scheduler() {
    local health
    find /etc/systemd/system -maxdepth 2 -name 'fleetspec-*' -type l -printf 'link %p %l\n'
    # shellcheck disable=SC2086  # It is a list of words.
    systemctl show -p Id,ActiveState,DropInPaths $UNITS | packed units
    health=$(ask_health)
    [ -n "$health" ] || return
    packed health <<<"$health"
    ask instances 60 | packed instances
}

exec 2>/dev/null
# Let a step that outlived its operator end first.
[ -e "$STEP_LOCK" ] && exec 8<"$STEP_LOCK" && flock --shared --wait 120 8
apply_lock_is_held && say locked_by "$(sed -n 2p "$APPLY_LOCK")"
machine
tuning
volume
contents
for name in "$@"; do artifact "$name"; done
release
scheduler
say end yes
