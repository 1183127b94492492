#!/bin/sh
# Grok ships compressed, and its launcher would unpack it again in every scratch home.
set -eu
node -e '
  const fs = require("node:fs");
  const packed = fs.readFileSync("node_modules/@xai-official/grok-linux-" + process.arch + "/bin/grok.br");
  fs.writeFileSync(".tools/grok", require("node:zlib").brotliDecompressSync(packed), { mode: 0o755 });
'
