#!/busybox sh
# shellcheck shell=dash disable=SC2154
# A guest's first process: builds its root from the host's, sets up RDMA, and starts the agent.
# A failure here ends the guest. /settings defines:
#   name, machine_id      who this guest is
#   init                  "systemd", or "shell" for no init system
#   fabric                "rxe" or "siw"
#   modules               files to load, in order
#   module_directory         where on the host the other modules are
#   addresses             one for each network interface
#   checkout, directory   the project, and where commands start
#   shares                host directories to mount writable, one a line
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
	mount --bind "/host$module_directory" /new/usr/lib/modules
}

mount_host_directories() {
	# The mounts above hide whatever the host keeps under /run and /dev.
	for directory in "$checkout" "$directory"; do
		if [ ! -d "/new$directory" ]; then
			mkdir -p "/new$directory"
			mount --bind "/host$directory" "/new$directory"
		fi
	done
	number=0
	echo "$shares" | while read -r directory && [ -n "$directory" ]; do
		mkdir -p "/new$directory"
		mount -t 9p -o $plan9 "share$number" "/new$directory"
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
	for directory in /new/etc/rdma-nbd /new/var/lib/rdma-nbd; do
		[ ! -d $directory ] || mount -t tmpfs -o mode=755 tmpfs $directory
	done
}

# Interface labN is cable N or, with no cable, a dummy. Its RDMA device is rxeN or siwN.
start_network() {
	ip link set lo up
	number=0
	for address in $addresses; do
		interface=dummy0
		[ ! -e /new/sys/class/net/eth$number ] || interface=eth$number
		ip link set $interface name lab$number
		ip address add "$address/24" dev lab$number
		ip link set lab$number mtu 9000 up
		chroot /new rdma link add "$fabric$number" type "$fabric" netdev lab$number
		number=$((number + 1))
	done
	chmod 666 /new/dev/infiniband/*
}

# None of the host's own services or mounts; and an agent that lasts through a shutdown.
prepare_systemd() {
	rm -f /new/.dockerenv /new/etc/fstab /new/etc/crypttab
	for directory in /new/etc/systemd/system /new/etc/init.d; do
		mkdir -p $directory
		mount -t tmpfs -o mode=755 tmpfs $directory
	done
	# The checkout may be under /tmp, which systemd would empty, or hide under tmp.mount.
	mkdir -p /new/etc/tmpfiles.d /new/etc/udev/rules.d
	ln -sf /dev/null /new/etc/tmpfiles.d/tmp.conf
	# Drivers for the rest of QEMU's hardware only cost time.
	ln -sf /dev/null /new/etc/udev/rules.d/80-drivers.rules
	# So do the generators, at each daemon-reload.
	mkdir -p /new/etc/systemd/system-generators
	for generator in /new/lib/systemd/system-generators/*; do
		[ "${generator##*/}" = systemd-fstab-generator ] ||
			ln -sf /dev/null "/new/etc/systemd/system-generators/${generator##*/}"
	done
	cd /new/etc/systemd/system
	ln -s /lib/systemd/system/multi-user.target default.target
	for unit in getty.target timers.target tmp.mount dev-hugepages.mount dev-mqueue.mount \
		sys-kernel-debug.mount sys-kernel-tracing.mount sys-kernel-config.mount \
		sys-fs-fuse-connections.mount ldconfig.service modprobe@drm.service \
		modprobe@configfs.service modprobe@fuse.service systemd-binfmt.service \
		systemd-logind.service systemd-random-seed.service systemd-sysusers.service \
		systemd-update-utmp.service systemd-update-utmp-runlevel.service; do
		ln -s /dev/null $unit
	done
	mkdir multi-user.target.wants
	ln -s ../lab-agent.service multi-user.target.wants/
	cat >lab-agent.service <<-END
		[Unit]
		DefaultDependencies=no
		After=basic.target
		FailureAction=poweroff-immediate
		[Service]
		ExecStart=/bin/sh /run/lab/start-agent
		TasksMax=infinity
	END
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
mount_host_directories
take_own_identity
start_network
start_other_cpus

mkdir -p /new/run/lab/home
cp /agent.py /new/run/lab/
cat >/new/run/lab/start-agent <<END
export PATH=$PATH HOME=/run/lab/home LANG=C.UTF-8 ADDR=${addresses%% *}
ulimit -l unlimited
. /run/lab/settings
cd "\$directory" && /usr/bin/python3 -IS /run/lab/agent.py <>"\$(echo /dev/vport*p1)"
END
cp /settings /new/run/lab/
if [ "$init" = systemd ]; then
	prepare_systemd
	exec switch_root /new /lib/systemd/systemd
fi
# The shell stays as process 1, to reap daemons. There is no udev for dmsetup to wait for.
DM_DISABLE_UDEV=1 exec switch_root /new /bin/sh /run/lab/start-agent
