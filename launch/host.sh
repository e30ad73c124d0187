#!/usr/bin/env bash
# The launcher's side on each host, which runs one job at a time. gcloud repeats a command whose connection
# dropped, so each of these is harmless when it comes twice.
#   start BUNDLE JOB EXTRAS [NAME=VALUE ...] | state | halt | stop | logs LINES
set -euo pipefail

readonly dir=$HOME/jaxdialog-job python=3.12 uv_version=0.14.0 grace_seconds=300

# The job holds this lock, so the answer is right after a crash or a reboot, when a process id would mislead.
is_running() { ! flock --nonblock "$dir/running" true; }

state() {
  local word=new job=none
  if [[ -e $dir/job ]]; then
    job=$(<"$dir/job") word=lost
    if is_running; then
      word=running
    else
      if [[ -s $dir/status ]]; then word=$(<"$dir/status"); fi
      if [[ -e $dir/stopped && $word != [01] ]]; then word=stopped; fi
    fi
  fi
  echo "$word $job"
}

start() {
  local bundle=$HOME/$1 job=$2
  if [[ -e $bundle ]] && ! is_running; then
    rm -rf "$dir/code" "$dir/status" "$dir/stopped" "$dir/pid"
    mkdir "$dir/code"
    tar --extract --gzip --touch --file="$bundle" --directory="$dir/code"
    echo "$job" >"$dir/job"
    exec 9>"$dir/running"
    flock 9
    setsid bash "$dir/code/launch/host.sh" run "${@:3}" </dev/null >>"$dir/log" 2>&1 8>&- &
    exec 9>&-
    while [[ ! -s $dir/pid ]] && is_running; do sleep 0.05; done # until it has left this login's session
  fi
  rm -f "$bundle"
}

# The image's own Python is too old for JAX, so uv brings one.
install() {
  local PATH=$PATH:$dir/uv
  if ! command -v uv >/dev/null; then
    curl --fail --silent --show-error --location --retry 5 "https://astral.sh/uv/$uv_version/install.sh" |
      UV_UNMANAGED_INSTALL=$dir/uv sh || return
  fi
  uv venv --quiet --allow-existing --python "$python" "$dir/venv" &&
    uv pip install --quiet --python "$dir/venv" --reinstall-package jaxdialog "$dir/code[$1]"
}

run() {
  local extras=$1 status=0 setting
  local -a arguments environment
  trap : TERM # outlive the job, which saves first, to note its status
  echo $$ >"$dir/pid"
  mapfile -d '' arguments <"$dir/code/arguments"
  mapfile -d '' environment <"$dir/code/environment"
  for setting in PYTHONUNBUFFERED=1 "${@:2}" "${environment[@]}"; do export "${setting?}"; done
  printf '== Installing and starting at %(%F %T %Z)T\n' -1
  install "$extras" && "$dir/venv/bin/jaxdialog" train "${arguments[@]}" || status=$?
  echo "$status" >"$dir/status"
  kill -s KILL -- "-$$" # its own group: a process left behind would keep the accelerator
}

halt() {
  local signal
  for signal in TERM KILL; do
    if is_running; then
      kill -s "$signal" -- "-$(<"$dir/pid")" || true
      flock --wait "$grace_seconds" "$dir/running" true || true
    fi
  done
}

cd
if [[ $1 == run ]]; then run "${@:2}"; fi
[[ -d $dir ]] || mkdir -m 700 "$dir"
echo "== jaxdialog =="
if [[ $1 == logs ]]; then
  [[ ! -e $dir/log ]] || tail -n "$2" "$dir/log"
  exit
fi
exec 8>"$dir/one-at-a-time"
flock 8
case $1 in
  start) start "${@:2}" ;;
  halt) halt ;;
  stop) : >"$dir/stopped" && halt ;; # the mark tells a watching launcher not to restart it
esac
state
