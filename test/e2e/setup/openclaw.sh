#!/bin/sh
# OpenClaw finishes its own installation on its first run, which must happen where its folder is writable.
set -eu
package=$PWD/node_modules/openclaw
[ -e "$package/.openclaw-lifecycle-pending" ] || exit 0
node24=$PWD/.tools/node24
# The box makes folders of its own in the folder that it is given.
trap 'rm -rf "$package/home" "$package/tmp" "$package/small"' EXIT
../support/isolated "$package" "$node24/bin/node" openclaw.mjs --version
