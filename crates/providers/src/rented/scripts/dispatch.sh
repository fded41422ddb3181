# shellcheck shell=sh
step=$1
shift
# Arguments that are not text come escaped.
if [ -n "$SM_ESCAPED" ]; then
    export SM_ESCAPED=
    for word; do
        word=$(printf '%b.' "$word")
        shift
        set -- "$@" "${word%.}"
    done
fi
"step_$step" "$@"
