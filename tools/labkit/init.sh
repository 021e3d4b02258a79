#!/busybox sh
# shellcheck shell=dash disable=SC2154
# A guest's first process: builds its root from the host's, sets up RDMA, and starts the agent.
# A failure here ends the guest. /settings defines:
#   name, machine_id      who this guest is
#   modules               files to load, in order
#   module_folder         where on the host the other modules are
#   addresses             one for each network interface
#   checkout, directory   the project, and where commands start
#   shares                host folders to mount writable, one a line
set -eu
/busybox mkdir -p /bin /proc /host /changes /new
/busybox mount -t proc proc /proc
/busybox --install -s /bin
# shellcheck source=/dev/null
. /settings
plan9=trans=virtio,version=9p2000.L,msize=512000

mount_root() {
	mount -t 9p -o $plan9,cache=loose,ro host /host
	mount -t tmpfs changes /changes
	mkdir /changes/upper /changes/work
	mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /new
	mount -t proc proc /new/proc
	mount -t sysfs sysfs /new/sys
	mount -t devtmpfs devtmpfs /new/dev
	mkdir -p /new/dev/shm /new/dev/pts /new/usr/lib/modules
	mount -t tmpfs -o size=90% tmpfs /new/dev/shm
	mount -t devpts devpts /new/dev/pts
	mount -t tmpfs -o mode=755 tmpfs /new/run
	ln -s /proc/self/fd /new/dev/fd
	ln -s fd/0 /new/dev/stdin
	ln -s fd/1 /new/dev/stdout
	ln -s fd/2 /new/dev/stderr
	mount --bind "/host$module_folder" /new/usr/lib/modules
}

mount_host_folders() {
	# The mounts above hide whatever the host keeps under /run and /dev.
	for folder in "$checkout" "$directory"; do
		if [ ! -d "/new$folder" ]; then
			mkdir -p "/new$folder"
			mount --bind "/host$folder" "/new$folder"
		fi
	done
	number=0
	echo "$shares" | while read -r folder && [ -n "$folder" ]; do
		mkdir -p "/new$folder"
		mount -t 9p -o $plan9 "share$number" "/new$folder"
		number=$((number + 1))
	done
}

# A guest must not pass for the host, nor use the host's keys and leases.
take_own_identity() {
	hostname "$name"
	rm -f /new/etc/machine-id /new/etc/hostname /new/etc/hosts /new/etc/resolv.conf
	echo "$machine_id" >/new/etc/machine-id
	echo "$name" >/new/etc/hostname
	printf '127.0.0.1 localhost\n::1 localhost\n%s %s\n' "${addresses%% *}" "$name" >/new/etc/hosts
	for folder in /new/etc/rdma-nbd /new/var/lib/rdma-nbd; do
		[ ! -d $folder ] || mount -t tmpfs -o mode=755 tmpfs $folder
	done
}

# Interface labN is cable N or, with no cable, a dummy. Its RDMA device is rxeN.
start_network() {
	ip link set lo up
	number=0
	for address in $addresses; do
		interface=dummy0
		[ ! -e /new/sys/class/net/eth$number ] || interface=eth$number
		ip link set $interface name lab$number
		ip address add "$address/24" dev lab$number
		ip link set lab$number mtu 9000 up
		chroot /new rdma link add rxe$number type rxe netdev lab$number
		number=$((number + 1))
	done
	chmod 666 /new/dev/infiniband/*
}

# Last of all: QEMU 7.2 can crash a guest that patches its code while a second CPU runs.
start_other_cpus() {
	for online in /new/sys/devices/system/cpu/cpu[1-9]*/online; do
		[ ! -e "$online" ] || echo 1 >"$online"
	done
}

export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
for module in $modules; do
	# Some are drivers for CPU features that this guest may lack.
	insmod "/$module" || echo "lab: did not load $module"
done
mount_root
mount_host_folders
take_own_identity
start_network
start_other_cpus

mkdir /new/run/lab
cp /agent.py /new/run/lab/
# There is no udev for dmsetup to wait for.
export HOME=/root LANG=C.UTF-8 DM_DISABLE_UDEV=1 ADDR="${addresses%% *}"
# shellcheck disable=SC3045
ulimit -l unlimited
echo "lab: starting the agent"
# The shell stays as process 1, to reap daemons. Another init would start the agent as a service.
# shellcheck disable=SC2016
exec switch_root /new /bin/sh -c \
	'cd "$0" && /usr/bin/python3 -IS /run/lab/agent.py <>"$(echo /dev/vport*p1)"; exit' "$directory"
