#!/bin/busybox sh
# Loads the drivers that Debian builds as modules, then moves to the system drive.
set -e
/bin/busybox --install -s /bin
mount -t devtmpfs devtmpfs /dev
mount -t proc proc /proc
mount -t sysfs sysfs /sys
for module in /modules/*.ko; do
    # One built for a CPU feature that this guest lacks refuses to load, and is not needed.
    insmod "$module" || true
done
mount -t squashfs -o ro /dev/vda /system
for tree in dev proc sys; do
    mount -o move "/$tree" "/system/$tree"
done
exec switch_root /system /usr/bin/busybox sh /opt/fleetspec/fleetspec/guest/init.sh
