#!/bin/sh
# A Python with LangChain, for frameworks.test.mjs.
set -eu
[ -d .tools/langchain ] || micromamba create -y -q -p "$PWD/.tools/langchain" -c conda-forge python=3.12 langchain=1.2.13
