#!/bin/sh
# A git that is newer than Debian's, for reftable.test.mjs.
set -eu
[ -d .tools/git ] || micromamba create -y -q -p "$PWD/.tools/git" -c conda-forge git=2.56
