#!/bin/sh
# Reads a wheel from standard input, and runs its self-test with the PyTorch of python3. It needs no
# network and no pip, and installs nothing.
set -eu
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cat >"$folder/wheel"
python3 -m zipfile --extract "$folder/wheel" "$folder"
printf '#!/usr/bin/env python3\nfrom ballast._launch import train\ntrain()\n' >"$folder/ballast/bin/ballast-train"
chmod +x "$folder"/ballast/bin/* "$folder"/ballast/_engines/*/ballast-train
PYTHONPATH="$folder${PYTHONPATH:+:$PYTHONPATH}" "$folder/ballast/bin/ballast" selftest "$@"
