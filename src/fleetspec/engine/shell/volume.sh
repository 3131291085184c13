# The optional encrypted storage volume. Arguments: a function, the disk, the path, and the way to unlock.
set -e -o pipefail
disk=$2 path=$3 unlock=$4
volume=/dev/mapper/fleetspec
key=/etc/cryptsetup-keys.d/fleetspec.key
mount_line="$volume $path xfs defaults,nofail 0 0"
unlock_line="fleetspec $disk $key luks,nofail"

# A volume is labelled `fleetspec-new` until it has its file system, and is never formatted after that.
label() {
    [ "$(blkid -p -o value -s TYPE "$disk")" != crypto_LUKS ] || blkid -p -o value -s LABEL "$disk"
}

is_mounted() {
    [ "$(findmnt -n -o SOURCE -M "$path")" = "$volume" ]
}

is_open_on_this_disk() {
    [ "$(ls "/sys/class/block/$(basename "$(realpath "$volume")")/slaves")" = "$(basename "$(realpath "$disk")")" ]
}

unlocks_as_asked() {
    if [ "$unlock" = boot ]; then
        [ -s "$key" ] && grep -qsxF "$unlock_line" /etc/crypttab
    else
        [ ! -e "$key" ]
    fi
}

state() {
    if [ ! -b "$disk" ]; then
        echo "$disk is not a disk; correct \`storage_disk\`"
    elif [ -e "$volume" ] && ! is_open_on_this_disk; then
        echo "its encrypted volume is on another disk than $disk; correct \`storage_disk\`"
    elif ! is_mounted && { findmnt -M "$path" >/dev/null || [ -n "$(ls -A "$path" 2>/dev/null)" ]; }; then
        echo "$path is in use, and a volume would hide it; drain the host, and run \`fleetspec host remove\` first"
    elif grep -v "^$volume " /etc/fstab 2>/dev/null | grep -qE "^[^#[:space:]]+[[:space:]]+$path/?[[:space:]]"; then
        echo "/etc/fstab has another volume for $path; remove that line, or this deploy"
    elif [[ $(label) =~ ^fleetspec(-new)?$ ]]; then
        if is_mounted && grep -qsxF "$mount_line" /etc/fstab && unlocks_as_asked; then echo ready; else echo ours; fi
    elif [ -n "$(wipefs --no-act "$disk"; lsblk -n -o MOUNTPOINT "$disk")" ] || [ "$(lsblk -n "$disk" | wc -l)" != 1 ]; then
        echo "$disk is not empty; name another disk, or erase it yourself with \`wipefs --all\`"
    else
        echo empty
    fi
}

# set_line FILE START LINE: replace the lines that begin with START. An empty LINE only removes them.
set_line() {
    { grep -sv "^$2 " "$1" || true; [ -z "$3" ] || echo "$3"; } >"$1.new"
    chmod 644 "$1.new"
    sync "$1.new"
    mv -T "$1.new" "$1"
}

provide() {
    local passphrase found
    passphrase=$(upload)
    found=$(state)
    case $found in
        empty) printf %s "$passphrase" | cryptsetup luksFormat -q --type luks2 --label fleetspec-new --key-file - "$disk" ;;
        ours | ready) ;;
        *) die "$found" ;;
    esac
    local action=(open "$disk" fleetspec)
    [ ! -e "$volume" ] || action=(open --test-passphrase "$disk")
    printf %s "$passphrase" | cryptsetup --key-file - "${action[@]}" ||
        die "cannot unlock $disk; check the secret \`storage_key\`"
    if [ "$(label)" = fleetspec-new ]; then
        mkfs.xfs -q -f -m reflink=1 "$volume"
        cryptsetup config --label fleetspec "$disk"
    fi
    if [ "$unlock" = boot ]; then
        mkdir -p "${key%/*}"
        printf %s "$passphrase" >"$key"
        set_line /etc/crypttab fleetspec "$unlock_line"
    elif [ -e "$key" ]; then
        set_line /etc/crypttab fleetspec ""
        shred -u "$key"
    fi
    set_line /etc/fstab "$volume" "$mount_line"
    mkdir -p "$path"
    sync -f /etc/fstab
    systemctl daemon-reload
    is_mounted || mount "$path" || is_mounted
}

"$1"
