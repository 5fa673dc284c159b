# shellcheck shell=sh disable=SC2154
# Finds or receives the launcher's executable on another host, and becomes its agent.
#
# `sh` reads this from stdin, so it does not matter which shell the login has. The launcher puts it
# in braces, after setting hash, size, path, machine and patience_ms, and sends nothing more until
# it is asked: the shell has then read all that it will.

say() { printf '\nhalay-arrival %s\n' "$1"; }
become() { say "$1" && exec "$2" agent "$patience_ms"; }
runs() { "$1" --version >/dev/null 2>&1; }
is_ours() { [ ! -L "$1" ] && [ -n "$(find "$1" -prune -user "$user" 2>/dev/null)" ]; }

give_up() {
    [ -z "$installed" ] || become unlike "$installed"
    echo "$1" >&2
    say unfit
    exit 1
}

user=$(id -u)
installed=$(command -v halay)
[ ! -d "$HOME" ] || set -- "$HOME/.cache/halay"
for parent in "${TMPDIR:-/tmp}" /tmp /var/tmp "${XDG_RUNTIME_DIR:-/dev/shm}" /dev/shm; do
    set -- "$@" "$parent/halay-$user"
done

[ "$(uname -sm)" = "$machine" ] || give_up "it is $(uname -sm), and the launch host is $machine"

for directory; do
    copy=$directory/$hash/halay
    if [ -x "$copy" ] && is_ours "$directory" && is_ours "$copy" && runs "$copy"; then
        touch "$directory/$hash" 2>/dev/null
        become cached "$copy"
    fi
done

for candidate in "$path" "$installed"; do
    if [ -f "$candidate" ] && [ -x "$candidate" ]; then
        case $(sha256sum 2>/dev/null <"$candidate") in
        "$hash"*) runs "$candidate" && become installed "$candidate" ;;
        esac
    fi
done

for directory; do
    # The ranks keep the login's umask. `-x` is false on a file system that is mounted noexec.
    draft=$( (
        umask 077 && mkdir -p "$directory" && is_ours "$directory" && chmod 700 "$directory" &&
            mktemp "$directory/draft.XXXXXXXX"
    ) 2>/dev/null) || continue
    free_kib=$(df -Pk "$directory" 2>/dev/null | { read -r _ && read -r _ _ _ kib _ && echo "$kib"; })
    if ! chmod 700 "$draft" || [ ! -x "$draft" ] || [ "${free_kib:-$size}" -le $((size / 1024)) ]; then
        rm -f "$draft"
        continue
    fi
    find "$directory/." ! -name . -prune -mtime +30 \( -name '????????????????????????????????' \
        -o -name 'draft.*' \) -exec rm -rf {} + 2>/dev/null
    say send
    copy=$directory/$hash/halay
    # Hosts that share a home get here together, and none may replace a copy that another runs.
    if head -c "$size" >"$draft" && [ "$(wc -c <"$draft")" -eq "$size" ] &&
        "$draft" --version >/dev/null && mkdir -p "$directory/$hash" &&
        { ln "$draft" "$copy" 2>/dev/null || { is_ours "$copy" && runs "$copy"; } ||
            mv -f "$draft" "$copy"; }; then
        rm -f "$draft"
        become sent "$copy"
    fi
    rm -f "$draft"
    give_up "the copy in $directory is incomplete or does not run"
done
give_up "none of these can hold a program: $*"
