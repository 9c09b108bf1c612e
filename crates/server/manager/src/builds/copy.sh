#!/bin/sh
# One COPY step, with Docker's meaning. It runs in the sandbox, as root if there is one.
set -eu
archive=$1 start=$2 source=$3 target=$4 owner=$5 mode=$6
tree=$(mktemp -d)
trap 'rm -rf "$tree" "$archive"' EXIT
if gzip -t <"$archive" 2>/dev/null; then tar -xzof "$archive" -C "$tree"; else tar -xof "$archive" -C "$tree"; fi
cd "$start"

# The archive has only what a pattern matched.
case $source in *[*?[]*) source=$(dirname -- "${source%%[*?[]*}x") ;; esac
case $owner in *:*) ;; *) owner=$owner:$(id -g "$owner") ;; esac
give() { [ "$(id -u)" != 0 ] || chown -hR "$owner" "$1"; }
make_directory() {
  [ ! -d "$1" ] || return 0
  make_directory "$(dirname -- "$1")"
  mkdir -- "$1"
  give "$1"
}

give "$tree/."
[ -z "$mode" ] || find "$tree" -type f -exec chmod "$mode" {} +
if [ -d "$tree/$source" ] && [ ! -L "$tree/$source" ]; then
  make_directory "$target"
  for entry in "$tree/$source"/* "$tree/$source"/.[!.]* "$tree/$source"/..?*; do
    if [ -e "$entry" ] || [ -L "$entry" ]; then cp -a -- "$entry" "$target/"; fi
  done
else
  make_directory "$(dirname -- "${target}x")"
  cp -a -- "$tree/$source" "$target"
fi
