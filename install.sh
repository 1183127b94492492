#!/bin/sh
# Installs guard for the current user, without root, and registers it with each agent found.
#
#   sh install.sh [AGENT...]                                  in a checkout: builds first
#   curl -fsSL BASE_URL/install.sh | sh [-s -- AGENT...]      from a release: downloads, and verifies checksums
#
# Nothing runs until the last line has arrived, and nothing is installed until every check has passed.
set -eu

# `npm run release` fills these in. They are empty in a checkout.
BASE_URL=''
GUARD_SHA256=''
RULES_SHA256=''
SOURCE_SHA256=''

OLDEST_NODE=20

fail() {
  printf 'guard was not installed: %s\n' "$1" >&2
  exit 1
}

has() { command -v "$1" >/dev/null 2>&1; }

check_machine() {
  case $(uname -s 2>/dev/null) in
  MINGW* | MSYS* | CYGWIN* | Windows*) fail "it does not run on native Windows. Install it, and your agent, inside WSL." ;;
  esac
  [ -d "${HOME:-}" ] || fail "HOME does not name a folder."
  advice="Install Node.js $OLDEST_NODE or later, then run this again."
  has node || fail "there is no node on the PATH. $advice"
  version=$(node --version) || fail "$(command -v node) does not run. $advice"
  major=${version#v}
  [ "${major%%.*}" -ge "$OLDEST_NODE" ] 2>/dev/null || fail "Node.js $version is too old. $advice"
}

# Node does the hashing: sha256sum is missing on macOS, and shasum on small Linux systems.
sha256() {
  node -p 'require("crypto").createHash("sha256").update(require("fs").readFileSync(process.argv[1])).digest("hex")' "$1"
}

# download NAME CHECKSUM
download() {
  if has curl; then
    curl -fsSL -o "$folder/$1" "$BASE_URL/$1"
  elif has wget; then
    wget -q -O "$folder/$1" "$BASE_URL/$1"
  else
    fail "it needs curl or wget."
  fi || fail "$BASE_URL/$1 could not be downloaded."
  [ "$(sha256 "$folder/$1")" = "$2" ] || fail "$BASE_URL/$1 has the wrong checksum."
}

fetch_release() {
  folder=$(mktemp -d "${TMPDIR:-/tmp}/guard-install.XXXXXX")
  trap 'rm -rf "$folder"' EXIT
  trap 'exit 1' HUP INT TERM
  download guard.js "$GUARD_SHA256"
  download rules.json "$RULES_SHA256"
  download guard.ts "$SOURCE_SHA256"
  # Or a package.json above the temp folder could make Node read guard.js as an ES module.
  echo '{"type": "commonjs"}' >"$folder/package.json"
}

build_checkout() {
  folder=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
  if [ ! -f "$0" ] || [ ! -f "$folder/guard.ts" ]; then
    fail "this copy of install.sh belongs to a checkout. Run it there, as: sh install.sh"
  fi
  has npm || fail "building a checkout needs npm."
  echo "Building guard in $folder"
  (cd "$folder" && npm ci --include=dev --ignore-scripts --no-audit --no-fund --loglevel=error && npm run --silent build) ||
    fail "the build failed."
}

link_command() {
  program=$HOME/.guard/bin/guard.js
  link=$HOME/.local/bin/guard
  echo
  if [ "$(readlink "$link" 2>/dev/null)" != "$program" ]; then
    if [ -e "$link" ] || [ -L "$link" ]; then
      printf '%s is another program, and was left alone. Run guard as: %s\n' "$link" "$program"
      return
    fi
    if ! { mkdir -p "${link%/*}" && ln -s "$program" "$link"; }; then
      printf '%s could not be made. Run guard as: %s\n' "$link" "$program"
      return
    fi
  fi
  found=$(command -v guard) || found=
  if [ -z "$found" ]; then
    echo "To put guard on your PATH, add this line to your shell's profile:"
    echo "  export PATH=\"\$HOME/.local/bin:\$PATH\""
  elif [ "$(readlink "$found")" != "$program" ]; then
    printf '%s comes first on your PATH. Run this guard as: %s\n' "$found" "$link"
  else
    echo "guard is on your PATH. Next: guard status"
  fi
}

main() {
  check_machine
  if [ -n "$BASE_URL" ]; then fetch_release; else build_checkout; fi
  # init also fails when one agent's settings cannot be read. guard is in place by then, and is needed to try again.
  status=0
  node "$folder/guard.js" init "$@" || status=$?
  [ ! -f "$HOME/.guard/bin/guard.js" ] || link_command
  return "$status"
}

# The braces make a cut inside this line a syntax error, instead of a run without its arguments.
{ main "$@" </dev/null; }
