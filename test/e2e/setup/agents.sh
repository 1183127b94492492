#!/bin/sh
# Fills an npm cache with guard's build tools, so that the install tests can build a checkout without a network.
set -eu
cache=$PWD/.tools/npm-cache
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp ../../package.json ../../package-lock.json "$scratch"
(cd "$scratch" && npm ci --include=dev --cache "$cache" --ignore-scripts --no-audit --no-fund --loglevel=error)
# The cache is keyed by the registry's address, and the box hides the user's npm settings.
node -p 'const url = new URL(process.argv[1]); url.origin + url.pathname' "$(npm config get registry)" >"$cache/registry"
