# shellcheck shell=sh disable=SC2154
# Finds or receives the launcher's executable on another host, and becomes its agent.
#
# `sh` reads this from stdin, so it does not matter which shell the login has. The launcher puts it
# in braces, after setting hash, size, path, machine and patience_ms, and sends nothing more until
# it is asked: the shell has then read all that it will.

say() { printf '\nhalay-arrival %s\n' "$1"; }
become() { say "$1" && exec "$2" agent "$patience_ms"; }
is_ours() { [ ! -L "$1" ] && [ -n "$(find "$1" -prune -user "$user" 2>/dev/null)" ]; }

user=$(id -u)
installed=$(command -v halay)
set -- "${HOME:-/nonexistent}/.cache/halay"
for parent in "${TMPDIR:-/tmp}" /tmp /var/tmp "${XDG_RUNTIME_DIR:-/dev/shm}" /dev/shm; do
    set -- "$@" "$parent/halay-$user"
done

if [ "$(uname -s) $(uname -m)" != "$machine" ]; then
    [ -z "$installed" ] || become unlike "$installed"
    echo "this host is $(uname -s) $(uname -m), and the launcher's is $machine" >&2
    say unfit
    exit 1
fi

for directory; do
    copy=$directory/$hash/halay
    if [ -x "$copy" ] && is_ours "$directory" && is_ours "$copy"; then
        touch "$directory/$hash" 2>/dev/null
        become cached "$copy"
    fi
done

for candidate in "$path" "$installed"; do
    if [ -f "$candidate" ] && [ -x "$candidate" ]; then
        case $(sha256sum 2>/dev/null <"$candidate") in
        "$hash"*) become installed "$candidate" ;;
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
    if head -c "$size" >"$draft" && [ "$(wc -c <"$draft")" -eq "$size" ] &&
        "$draft" --version >/dev/null && mkdir -p "$directory/$hash" && mv -f "$draft" "$copy"; then
        become sent "$copy"
    fi
    rm -f "$draft"
    [ -z "$installed" ] || become unlike "$installed"
    say unfit
    exit 1
done

[ -z "$installed" ] || become unlike "$installed"
echo "none of these can hold a program: $*" >&2
say unfit
exit 1
