# shellcheck shell=sh
# The first command on a new machine, as its default user. It prints one fact to a line.
set -e
id -u
id -g
uname -m
for file in "/proc/$$/environ" /etc/passwd /etc/group; do
    head -c 4194304 "$file" | base64 -w0
    echo
done
