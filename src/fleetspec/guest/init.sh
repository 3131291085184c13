# Process 1. It stays a shell because a waiting shell reaps every orphan.
# If it ends, the kernel panics and Firecracker exits, which the host notices.
set -e
busybox=/usr/bin/busybox
$busybox mount -t tmpfs -o mode=755 tmpfs /run
$busybox mount -t cgroup2 cgroup2 /sys/fs/cgroup
$busybox mkdir -p /dev/pts /dev/shm /sys/fs/cgroup/agent/main
$busybox mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts /dev/pts
$busybox mount -t tmpfs tmpfs /dev/shm
$busybox ln -s /proc/self/fd /dev/fd
$busybox ln -s /proc/self/fd/0 /dev/stdin
$busybox ln -s /proc/self/fd/1 /dev/stdout
$busybox ln -s /proc/self/fd/2 /dev/stderr
$busybox mount -t squashfs -o ro /dev/vdb /mnt/image

# A warm template has this name until an instance gets its own.
echo localhost > /proc/sys/kernel/hostname
# A closed connection would hold its port for a minute of the guest's time, through any sleep.
echo 0 > /proc/sys/net/ipv4/tcp_max_tw_buckets
# TCP sends smaller packets as round trips grow. Here each packet costs CPU time, so that would
# lengthen the round trip further, and a large reply would slow down until its end.
echo 44 > /proc/sys/net/ipv4/tcp_min_tso_segs
# As in a container, an image's user may listen on any port.
echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start
# The link has two ends with fixed addresses, so IPv6 has nothing to discover.
echo 1 > /proc/sys/net/ipv6/conf/eth0/addr_gen_mode
echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_ra
echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_dad
# The fs_ values come from the kernel's command line.
$busybox ip link set lo up
$busybox ip address add "$fs_address/30" dev eth0
$busybox ip link set eth0 up
$busybox arp -s "$fs_gateway" "$fs_gateway_mac"
$busybox ip route add default via "$fs_gateway"
$busybox ip address add "$fs_link6/64" dev eth0
$busybox ip address add "$fs_address6/128" dev eth0
$busybox ip -6 route add default via "$fs_gateway6" dev eth0

PYTHONPATH=/opt/fleetspec /usr/bin/python3 -S -B -X utf8 -m fleetspec.guest.supervisor
echo "the supervisor ended"
