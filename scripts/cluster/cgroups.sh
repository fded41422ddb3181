# shellcheck shell=bash
# For a program that `confine` has started, and that runs containers.

# Only hierarchies that exist already are mounted, and each starts at the node's own group.
cgroups() {
  local version=1 hierarchies controller
  [[ ! -e /sys/fs/cgroup/cgroup.controllers ]] || version=2
  hierarchies=$(findmnt --list --noheadings --types cgroup,cgroup2 --output TARGET,FSTYPE,FS-OPTIONS)
  mount -t sysfs sysfs /sys
  mount -o remount,bind,ro /sys
  if ((version == 2)); then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir /sys/fs/cgroup/node
    # A group that hands controllers down can have no process of its own.
    echo 1 >/sys/fs/cgroup/node/cgroup.procs
    for controller in $(</sys/fs/cgroup/cgroup.controllers); do
      echo "+$controller" >/sys/fs/cgroup/cgroup.subtree_control
    done
    return
  fi
  mount -t tmpfs cgroups /sys/fs/cgroup
  while read -r target type options; do
    [[ $target == /sys/fs/cgroup/* && ! -e $target ]] || continue
    [[ $options != *name=* ]] || options+=,none
    mkdir "$target"
    mount -t "$type" -o "$options" cgroup "$target"
  done <<<"$hierarchies"
}

# A frozen process cannot be killed, and would keep the namespace alive.
thaw() {
  find /sys/fs/cgroup/freezer -name freezer.state -exec sh -c 'echo THAWED >"$1"' sh {} \; 2>/dev/null || true
}
