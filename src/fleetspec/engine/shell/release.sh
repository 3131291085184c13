# A release from upload to confirmation. The first argument names the function to run.
# `previous` always names a release that passed its health check; those hold $APPLIED. The host
# can go back to it for as long as it has its secrets.
set -o pipefail

point() {
    ln -sfnT "$2" "$1.new" && mv -T "$1.new" "$1" && sync "$CONFIG_ROOT"
}

# A release's `secrets` is a link to STORAGE/$RELEASE_SECRETS/NAME. Earlier versions made it a
# directory on the root file system, which may not be encrypted, so those files are overwritten.
drop_secrets() {
    if [ -d "$1/secrets" ] && [ ! -L "$1/secrets" ]; then
        find "$1/secrets" -type f -links 1 -exec shred -n 1 {} + || true
    fi
    rm -rf "$1/secrets"
}

# Deletes every release but the current and the previous one, and the secrets that neither links to.
prune() {
    local path target
    for path in "$RELEASES"/* "$RELEASES/.incoming"; do
        target=$(readlink "$path/secrets") && sweep_secrets "${target%/*}"
        if [ ! "$path" -ef "$CURRENT" ] && [ ! "$path" -ef "$PREVIOUS" ]; then
            [ -L "$path" ] || drop_secrets "$path"
            rm -rf "$path"
        fi
    done
}

sweep_secrets() {
    local path
    [ "${1##*/}" = "$RELEASE_SECRETS" ] || return 0
    for path in "$1"/*; do
        [ "$path" -ef "$CURRENT/secrets" ] || [ "$path" -ef "$PREVIOUS/secrets" ] || rm -rf "$path"
    done
}

# stage NAME STORAGE: unpack standard input beside the current release, and its secrets in STORAGE.
stage() {
    set -e
    local archive store=$2/$RELEASE_SECRETS
    prune
    # It is read twice, and must not be written whole to either file system.
    archive=$(upload | base64)
    trap prune EXIT
    mkdir "$RELEASES/.incoming"
    ln -s "$store/$1" "$RELEASES/.incoming/secrets"
    # The spare file holds room for the next secrets, so that a full volume still takes an apply.
    rm -f "$store/.spare"
    mkdir -p "$store/$1"
    printf '%s' "$archive" | base64 -d | unpack "$store/$1" --strip-components 1 secrets
    printf '%s' "$archive" | base64 -d | unpack "$RELEASES/.incoming" --anchored --exclude secrets
    fallocate -l 16M "$store/.spare" 2>/dev/null || true
    find "$store/" -exec sync "$2/" {} +
    sync -f "$RELEASES/.incoming"
    mv -T "$RELEASES/.incoming" "$RELEASES/$1"
    trap - EXIT
    sync "$RELEASES"
}

unpack() {
    tar -x -z -p --no-same-owner -C "$@"
}

# switch NAME ARTIFACT...
switch() {
    set -e
    local name=$1 path
    shift
    for path in "$RELEASES/$name" "$@"; do
        [ -d "$path" ] || die "$path is missing; apply again"
    done
    if [ -e "$CURRENT" ] && [ ! -L "$CURRENT" ]; then
        mv -T "$CURRENT" "$RELEASES/before-$name"
        point "$CURRENT" "releases/before-$name"
    fi
    [ ! -f "$CURRENT/$APPLIED" ] || point "$PREVIOUS" "$(readlink "$CURRENT")"
    arm
    point "$CURRENT" "releases/$name"
    prune
}

# The guard runs under systemd, so that it needs neither the operator nor the network.
arm() {
    disarm
    [ -d "$PREVIOUS/secrets/" ] || return 0
    printf '%s\n' "$BASH_EXECUTION_STRING" >"$GUARD_SCRIPT"
    systemd-run --quiet --collect --unit "$GUARD_UNIT" -p SyslogIdentifier=fleetspec-revert \
        --description "fleetspec: revert a release that nobody confirms" \
        /bin/bash "$GUARD_SCRIPT" guard
}

disarm() {
    [ -e "$GUARD_SCRIPT" ] || return 0
    systemctl stop "$GUARD_UNIT" 2>/dev/null || true
    rm -f "$GUARD_SCRIPT"
}

guard() {
    exec 8>>"$STEP_LOCK"
    while flock --shared "$APPLY_LOCK" true && flock 8 && apply_lock_is_held; do
        flock --unlock 8  # Another apply has come, and may yet finish the job.
    done
    rm -f "$GUARD_SCRIPT"
    [ -f "$CURRENT/$APPLIED" ] && return
    echo "the apply ended without confirming $(readlink "$CURRENT"); going back"
    go_back
}

runtime_in() {
    sed -n 's/.*"runtime": *"\([^"]*\)".*/\1/p'
}

# The VMs' unit is never restarted, so its limit on swap is written to its live cgroup.
forbid_swap() {
    local limit=/sys/fs/cgroup/$VMS_CGROUP/memory.swap.max
    if [ -w "$limit" ] && [ "$(systemctl show --value -p MemorySwapMax "$VMS_UNIT")" = 0 ]; then
        echo 0 >"$limit"
    fi
}

# load [restart]: have the scheduler serve the current release.
load() {
    local answer since=$EPOCHSECONDS
    if [ -z "$1" ] && [ "$(ask_health | runtime_in)" = "$(runtime_in <"$CURRENT/$HOST_FILE")" ]; then
        answer=$(ask reload 600)
        [[ $answer == HTTP/1.?\ 200* ]] && return
        answer=$(sed -n 's/.*"message": *"\(.*\)".*/\1/p' <<<"$answer")
        echo "the scheduler did not load the release: ${answer:-it gave no answer}" >&2
        return 1
    fi
    # It finishes its requests while their scheduler runs. The next scheduler starts its own.
    systemctl stop "$INGRESS_UNIT" 2>/dev/null || true
    systemctl daemon-reload
    forbid_swap
    [ -S "$CONTROL_SOCKET" ] || systemctl restart "$SOCKET_UNIT"
    systemctl restart "$SCHEDULER_UNIT" 2>/dev/null && return
    journalctl --sync
    echo "the scheduler did not start; see \`journalctl -u $SCHEDULER_UNIT\`" >&2
    journalctl -q -o cat -n 1 --since "@$since" "_SYSTEMD_UNIT=$SCHEDULER_UNIT" >&2
    return 1
}

go_back() {
    local failed good also
    failed=$(readlink "$CURRENT")
    { good=$(readlink "$PREVIOUS") && [ -d "$PREVIOUS/secrets/" ]; } ||
        die "it has no earlier release to go back to"
    [ "$failed" = "$good" ] || rm -f "$CURRENT/$APPLIED"
    point "$CURRENT" "$good" || exit
    if ! load ''; then
        # State can outgrow a release, as when a new tenant key is already in use.
        point "$CURRENT" "$failed" && load '' 2>/dev/null &&
            die "it stays on the new release, which alone can serve it"
        point "$CURRENT" "$good"
        also=", where its scheduler does not start either"
    fi
    echo "it is back on its previous release$also"
    rm -f "$PREVIOUS"
    prune
}

# revert [confirmed]: undo the current release, if it is unconfirmed or told so.
revert() {
    disarm
    if [ -z "$1" ] && [ -f "$CURRENT/$APPLIED" ] || [ ! -e "$CURRENT" ]; then
        prune
        echo "its configuration was not switched"
    else
        go_back
    fi
}

# Deletes the previous release's secrets, once the current release has passed its soak.
retire() {
    set -e
    local target
    [ -f "$CURRENT/$APPLIED" ] || return 0
    if [ "$PREVIOUS" -ef "$CURRENT" ]; then
        rm "$PREVIOUS"
    else
        target=$(readlink "$PREVIOUS/secrets") || true
        drop_secrets "$PREVIOUS"
        sweep_secrets "${target%/*}"
    fi
    prune
}

# confirm RECORD
confirm() {
    set -e
    printf '%s\n' "$1" >"$CURRENT/$APPLIED.new"
    chmod 644 "$CURRENT/$APPLIED.new"
    sync "$CURRENT/$APPLIED.new"
    mv -T "$CURRENT/$APPLIED.new" "$CURRENT/$APPLIED"
    sync "$CURRENT/"
    disarm
    prune
}

"$@"
