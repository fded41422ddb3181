# shellcheck shell=sh disable=SC2153
# What sandmount does on a rented machine. $1 is the step, and variables that start with SM_ say the rest.
#
# With SM_UID, a step starts as root and gives that up before it touches anything of the workload's.
# A command's processes carry its tag in the limit on file locks, which Linux inherits and no longer enforces.
# The tag is SM_FAMILY and seven digits. The processes that relay a command's output have 9999999.

# The workload may be able to write to other folders on PATH, such as /usr/local/bin.
if [ -n "$SM_UID" ]; then PATH=/usr/sbin:/usr/bin:/sbin:/bin; fi
export LC_ALL=C
umask 022
state=${0%/*}

# Becomes the user, for good.
lower() {
    [ -n "$SM_UID" ] || exec "$@"
    exec ${SM_ISOLATED:+nsenter "--net=$state/private/net"} \
        setpriv --no-new-privs --reuid "$SM_UID" --regid "$SM_GID" "$SM_GROUPS" -- "$@"
}

is_isolated() { [ "$(stat -f -c %T "$state/private/net" 2>/dev/null)" = nsfs ]; }

# Does nothing more if the machine has restarted, or its mount server has died.
check_boot() {
    [ -z "$SM_ISOLATED" ] || is_isolated || exit 200
    [ -z "$SM_SERVED" ] || ! flock --nonblock --shared "$state/private/lock" true || exit 200
}

# Runs a command, whose output may be binary.
encoded() {
    { code=$({ { ("$@") 3>&- 4>&-; echo $? >&3; } | base64 -w0 >&4; } 3>&1); } 4>&1
    return "$code"
}

# The living processes whose tags end with what the pattern matches.
members() {
    grep -lsE "^Max file locks +[0-9]+ +$SM_FAMILY$1 " /proc/[0-9]*/limits | sed 's/limits$/status/' |
        xargs -r grep -Ls '^State:.Z' | cut -d/ -f3
}

# Takes a pattern and a signal. A process may fork just before it is killed or stopped.
signal_all() {
    before=
    while now=$(members "$1") && [ -n "$now" ] && [ "$now" != "$before" ]; do
        # shellcheck disable=SC2086 # It is a list of numbers.
        kill "-$2" $now 2>/dev/null
        case $2 in KILL | STOP) before=$now ;; *) break ;; esac
    done
    return 0
}

# Takes a pattern and a number of seconds.
wait_for_all() {
    deadline=$(($(date +%s) + $2))
    while [ -n "$(members "$1")" ] && [ "$(date +%s)" -le "$deadline" ]; do sleep 0.02; done
}

# Gives the workload a network of its own, with only its loopback up.
isolate() {
    is_isolated && return
    : >"$state/private/net" && unshare "--net=$state/private/net" /bin/sh -c '
        ip link set lo up || perl -e "socket S, 2, 2, 0; ioctl S, 0x8914, pack q(a16 s x22), q(lo), 73 or die"' &&
        return
    umount "$state/private/net"
    return 1
}

# Nobody reads what an earlier supervisor left running, and its services are about to start again.
step_reset() {
    step_terminate
    step_kill
    if [ -n "$SM_WANTS_ISOLATION" ] && isolate 2>/dev/null; then echo isolated; fi
}

step_isolate() { isolate; }

step_terminate() {
    [ -n "$(members '[0-8][0-9]{6}')" ] || return 0
    signal_all '[0-8][0-9]{6}' TERM
    signal_all '[0-8][0-9]{6}' CONT
    wait_for_all '[0-8][0-9]{6}' 3
}

# A dying process still closes its files, and writes back those that it has mapped.
step_kill() {
    [ -n "$(members '[0-9]{7}')" ] || return 0
    signal_all '[0-9]{7}' KILL
    wait_for_all '[0-9]{7}' 30
}

step_signal_all() { signal_all "$@"; }

# Takes a command's first process and a signal. Without `setsid`, it leads no group.
step_signal_group() {
    # shellcheck disable=SC2016 # They are that shell's arguments.
    lower /bin/sh -c 'kill "-$2" "-$1" || kill "-$2" "$1" || :' sandmount "$@" 2>/dev/null
}

step_resize() { lower stty -F "/proc/$1/fd/0" rows "$2" cols "$3"; }

step_accounts() { encoded head -c 4194304 "/etc/$1"; }

# Runs one of the file steps as the user.
step_as_user() {
    check_boot
    encoded lower /bin/sh "$0" "$@"
}

# The same for output that may be large. Unless it is small, it stays in out/$1 and nothing is printed.
step_fetch() {
    check_boot
    out=$state/out/$1
    [ -z "$2" ] || rm -f "$state/out/$2"
    shift 2
    # The step may be running twice.
    (lower /bin/sh "$0" "$@") >"$out.$$"
    code=$?
    if [ "$code" = 0 ]; then
        [ "$(wc -c <"$out.$$")" -le 131072 ] || exec mv -f "$out.$$" "$out"
        base64 -w0 "$out.$$"
    fi
    rm -f "$out.$$"
    return "$code"
}

# The same for input, which is in the files in/$1.*.
step_deliver() {
    check_boot
    name=$1
    shift
    (lower /bin/sh "$0" "$@")
    code=$?
    step_forget "$name"
    return "$code"
}

step_forget() { rm -f "$state/in/$1".* "$state/out/$1"; }

step_has_kit() { [ ! -d "$state/$1" ] || printf yes | base64; }

# Takes the kit's name, its archive's name in in/, and the archive's digest. The workload could have changed
# the pieces, so it is the copy that is checked.
step_unpack_kit() {
    draft=$(mktemp -d "$state/private/draft.XXXXXX") || return
    (
        set -e
        cd "$draft"
        for piece in "$state/in/$2".*; do dd "if=$piece" iflag=nofollow,nonblock bs=1M status=none; done >archive
        echo "$3  archive" | sha256sum --check --quiet >&2
        mkdir kit
        tar -xzf archive -C kit --no-same-owner
        rm -rf "$state"/kit-*
        mv kit "$state/$1"
    )
    code=$?
    rm -rf "$draft"
    step_forget "$2"
    return "$code"
}

# Runs our executable, as root and with nothing of the machine's environment.
step_own() { encoded env -i "PATH=$PATH" HOME=/root "$@"; }
