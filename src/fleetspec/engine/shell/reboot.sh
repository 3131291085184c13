# The steps of `host reboot`. Arguments: the step, and for `mark` the mark's text.
mark=$CONFIG_ROOT/reboot-mark

# Headers and modules go along, or DKMS could not build its drivers for the new kernel.
kernel_packages() {
    dpkg-query -W -f '${db:Status-Abbrev}${Package}\n' 'linux-*' 2>/dev/null |
        sed -nE 's/^ii (linux-(image|headers|modules|generic|virtual)\b.*)/\1/p'
}

upgrade_kernel() {
    local packages
    mapfile -t packages < <(kernel_packages)
    DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get -qq --yes "$@" \
        -o DPkg::Lock::Timeout=300 -o Dpkg::Options::=--force-confold \
        --only-upgrade --no-remove install "${packages[@]}" </dev/null
}

case $1 in
    boot)
        read -r uptime _ </proc/uptime
        echo "id $(</proc/sys/kernel/random/boot_id)"
        echo "kernel $(uname -r)"
        echo "uptime $uptime"
        find /boot/ -maxdepth 1 -name 'vmlinuz-*' -printf 'installed %f\n' 2>/dev/null
        [ -e /run/reboot-required ] && echo wants_reboot yes
        # A mark that is a week old belongs to a reboot that was given up.
        find "$mark" -mtime -7 -exec sed 's/^/mark /' {} + 2>/dev/null
        true
        ;;
    pending)
        umask 022
        kernel_packages | grep -q '^linux-image-[a-z]' ||
            die "no package such as linux-image-amd64 brings it new kernels, or that one is on hold"
        # Without this option, a mirror that is down would look like one with nothing new.
        apt-get -qq -o APT::Update::Error-Mode=any update && upgrade_kernel --simulate
        ;;
    patch)
        umask 022
        upgrade_kernel && touch /run/reboot-required
        ;;
    mark) echo "$2" >"$mark" ;;
    unmark) rm -f "$mark" ;;
esac
