#!/usr/bin/env bash
# test_tools.sh FOLDER PREFIX puts in FOLDER/bin the programs that the tests need, that conda-forge
# lacks and that the system has not got. It needs no root: Debian's packages are only unpacked.
# It also adds env/pypi.txt to the environment PREFIX.
set -euo pipefail
folder=$1
prefix=$2

uv pip install --quiet --python "$prefix/bin/python" --requirements "$(dirname "$0")/../env/pypi.txt"

has() { command -v "$@" >/dev/null; }
declare -A packages=([chromium]="chromium fonts-dejavu-core" [promtool]=prometheus [ip]=iproute2)
declare -A paths=([chromium]=usr/lib/chromium/chromium [promtool]=usr/bin/promtool [ip]=bin/ip)
missing=()
has chromium || has google-chrome || missing+=(chromium)
has promtool || missing+=(promtool)
has ip || missing+=(ip)
# Never the system's, whose commands reach a real cluster.
[[ -x $folder/slurm/usr/sbin/slurmd ]] || missing+=(slurm)
((${#missing[@]})) || exit 0

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$scratch"/{lists,archives}/partial "$folder"/{bin,root}
apt=(apt-get -qq "-oDir::State::Lists=$scratch/lists" "-oDir::Cache=$scratch" -oDebug::NoLocking=1
  "-oAPT::Sandbox::User=$(id -un)")
# One broken source fails the update, and the packages may still come from another.
"${apt[@]}" update || true

# unpack ROOT PACKAGE...
unpack() {
  "${apt[@]}" install --download-only --reinstall --yes --no-install-recommends "${@:2}" || return 0
  for package in "$scratch"/archives/*.deb; do dpkg-deb --extract "$package" "$1"; done
  rm "$scratch"/archives/*.deb
}

for program in "${missing[@]}"; do
  echo "dev: fetching $program" >&2
  if [[ $program == slurm ]]; then
    unpack "$folder/slurm" munge slurm-client slurm-wlm-basic-plugins slurmctld slurmd
    # Debian's install would make these links.
    for path in "$folder"/slurm/usr/sbin/*-wlm; do
      if [[ -x $path ]]; then ln -sf "$path" "${path%-wlm}"; fi
    done
    continue
  fi
  # shellcheck disable=SC2086
  unpack "$folder/root" ${packages[$program]}
  path=$folder/root/${paths[$program]}
  [[ -x $path ]] || path=$folder/root/usr/${paths[$program]}
  if [[ -x $path ]]; then
    libraries=$(printf '%s:' "$folder"/root/{usr/,}lib/x86_64-linux-gnu{,/pulseaudio})
    printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q XDG_DATA_HOME=%q FONTCONFIG_PATH=%q exec %q "$@"\n' \
      "${libraries%:}" "$folder/root/usr/share" "/etc/fonts:$folder/root/etc/fonts" "$path" >"$folder/bin/$program"
    chmod +x "$folder/bin/$program"
  elif [[ $program == chromium ]]; then
    # Ubuntu has it only as a snap, and other systems have no apt.
    playwright install chromium-headless-shell || echo "dev: the dashboard's tests need Chromium" >&2
  else
    echo "dev: some tests need $program on PATH" >&2
  fi
done
