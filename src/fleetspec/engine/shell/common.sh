# Comes before each of the other scripts, after the variables of scripts.py.
export LC_ALL=C PATH=/usr/sbin:/usr/bin:/sbin:/bin
umask 077
cd /

die() {
    echo "$*" >&2
    exit 1
}

# ask CALL SECONDS: the scheduler's whole HTTP answer.
ask() {
    printf 'POST /v1/%s HTTP/1.0\r\n%s\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}' \
        "$1" "$ACTOR_HEADER" | timeout "$2" socat -t "$2" - "UNIX-CONNECT:$CONTROL_SOCKET,shut-none"
}

# The socket would start a stopped scheduler, and looking must change nothing.
ask_health() {
    case $(systemctl is-active "$SCHEDULER_UNIT") in
        active) ask health 30 ;;
        activating) ask health 3 ;;
    esac
}

apply_lock_is_held() {
    [ -e "$APPLY_LOCK" ] && ! flock --shared --nonblock "$APPLY_LOCK" true
}

# seal FIELDS: a digest of what `find` knows about the artifact in this directory.
seal() {
    find . ! -path "./$SEAL" \( -type d -printf 'd %m %U:%G %P\n' -o -printf "%y %m %U:%G $1 %P\n" \) |
        sort | sha256sum
}

# Whether the artifact in this directory is intact. Files are hashed only if just their times changed.
is_intact() {
    local with_times without_times
    { read -r with_times; read -r without_times; } <"$SEAL"
    [ "$(seal '%s %T@')" = "$with_times" ] ||
        { [ "$(seal %s)" = "$without_times" ] && sha256sum --check --status "$CHECKSUMS"; }
}

# Copies standard input, and gives up if the operator goes silent.
upload() {
    socat -u -b 262144 -T "$PATIENCE" STDIN STDOUT
}
