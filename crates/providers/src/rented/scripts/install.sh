# shellcheck shell=sh disable=SC2153
# Readies a machine, at every start. It takes our folder, the working folder and the text of the steps.
set -e
if [ -n "$SM_UID" ]; then PATH=/usr/sbin:/usr/bin:/sbin:/bin; fi
umask 022
if [ -n "$SM_IS_NEW" ]; then
    mkdir -p -- "$2"
    if [ -n "$SM_UID" ]; then
        chown -h -- "$SM_UID:$SM_GID" "$2"
        setpriv --no-new-privs --reuid "$SM_UID" --regid "$SM_GID" --clear-groups true 2>/dev/null || exit 201
    fi
fi
# A transfer's name is a secret, so nobody may list these.
rm -rf "$1/in" "$1/out"
mkdir -p "$1/in" "$1/out" "$1/private"
chmod 1733 "$1/in"
chmod 711 "$1/out"
chmod 700 "$1/private"
printf %s "$3" >"$1/steps.new"
mv "$1/steps.new" "$1/steps"
exec /bin/sh "$1/steps" reset
