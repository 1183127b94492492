#!/bin/sh
# Runs as root inside the guest that ./run boots, and nowhere else: it writes units and settings.
# shellcheck disable=SC2317 # functions are called through check and eventually
set -u
grep -qx ID=test /etc/os-release || { echo "This runs only in the test guest." >&2; exit 1; }
failed=0

# `scope` says whose systemd and whose guard are meant: root's (system) or those of the user "agent" (user).
as_owner() {
  if [ "$scope" = system ]; then "$@"; else
    /usr/bin/setpriv --reuid 1000 --regid 1000 --clear-groups env HOME=/home/agent XDG_RUNTIME_DIR=/run/user/1000 "$@"
  fi
}
control() { as_owner systemctl "--$scope" --quiet "$@"; }
property() { control show --value -p "$2" "$1"; }

eventually() {
  for _ in $(seq 120); do
    "$@" && return
    sleep 0.5
  done
  return 1
}

check() {
  name=$1
  shift
  if "$@"; then echo "ok   $scope: $name"; else
    echo "FAIL $scope: $name"
    tail -n 5 "$log"
    journalctl --no-pager -q -n 8
    failed=1
  fi
}

# add_unit NAME COMMAND
add_unit() {
  printf '[Service]\nExecStart=%s\nRestart=always\n' "$2" >"$units/$1.service"
  control daemon-reload
  control start "$1"
}

logged() { grep -qs "$1" "$log"; }

# provoke ACTION UNIT: restarts guard with that action on that unit, and gives it a loop to find.
provoke() {
  control stop guard
  rm -f "$log"
  cat >"$home/.guard/config.json" <<JSON
{ "adapter": { "type": "/test/adapter.mjs", "intervalSec": 1 }, "rules": [{ "type": "loop", "action": "$1" }],
  "service": "$2", "logFile": "$log" }
JSON
  touch "$home/.guard/looping"
  control start guard
}

is_watching() { as_owner node /test/guard.js status --json | grep -q "\"pid\": *$(property guard MainPID)\b"; }
has_new_pid() { control is-active "$1" && [ "$(property "$1" MainPID)" != "$2" ]; }

starts() {
  as_owner node /test/guard.js init >/dev/null && cp "/test/$scope/guard.service" "$units" &&
    control enable --now guard.service && eventually is_watching
}

comes_back() {
  pid=$(property guard MainPID)
  control kill --signal=SIGKILL guard && eventually has_new_pid guard "$pid" && eventually is_watching
}

restarts() {
  pid=$(property "$1" MainPID)
  provoke restart "$1"
  eventually logged 'guard: restarted' && has_new_pid "$1" "$pid" && [ ! -e "$home/.guard/looping" ] &&
    grep -q '"action":"restarted"' "$home/.guard/activity.jsonl" && ! logged 'guard: failed'
}

stops() {
  provoke stop "$1"
  eventually logged 'guard: stopped' && sleep 3 && [ "$(property "$1" MainPID)" = 0 ] &&
    [ ! -e "$home/.guard/looping" ] && ! logged 'guard: failed'
}

# reports ACTION UNIT CAUSE
reports() {
  provoke "$1" "$2"
  eventually logged "guard: failed.*$3" && ! logged 'guard: stopped' && ! logged 'guard: restarted'
}

spares_the_system_unit() { reports restart deaf 'denied' && ! systemctl is-active --quiet deaf; }

starts_for_the_fleet() {
  control disable --now guard.service && rm "$units/guard.service" && systemctl stop user-manager &&
    mkdir -p /etc/guard /etc/systemd/user && cp /test/fleet/config.json /etc/guard &&
    cp /test/fleet/guard.service /etc/systemd/user && systemctl --global --quiet enable guard.service &&
    systemctl start user-manager && eventually is_watching
}

common_checks() {
  add_unit agent '/bin/sleep 9999'
  check "the documented unit starts guard" starts
  check "guard comes back after a kill" comes_back
  check "restart aborts the run and restarts the unit" restarts agent
  check "stop aborts the run, and the unit stays down" stops agent
}

echo "PID 1 is $(cat /proc/1/comm): $(systemctl --version | head -n 1), Node $(node --version)"

scope=system home=/root units=/etc/systemd/system log=/var/log/guard/guard.log
common_checks
printf 'trap "" TERM\nwhile :; do sleep 1; done\n' >/test/deaf.sh
add_unit deaf '/bin/sh /test/deaf.sh'
check "restart replaces an agent that ignores SIGTERM" restarts deaf
check "stop ends an agent that ignores SIGTERM" stops deaf
check "an unknown unit is reported" reports stop unknown 'not loaded'
add_unit broken /missing
check "a unit that does not come up again is reported" reports restart broken 'did not restart'
control stop guard

scope=user home=/home/agent units=/home/agent/.config/systemd/user log=/home/agent/guard.log
mkdir -p /run/user/1000 "$units"
chown -R agent:agent /run/user/1000 "$home"
# The guest has no logind, so this stands in for `loginctl enable-linger`.
printf '%s\n' '[Service]' User=agent Type=notify Delegate=yes Environment=XDG_RUNTIME_DIR=/run/user/1000 \
  'ExecStart=/lib/systemd/systemd --user' >/etc/systemd/system/user-manager.service
systemctl start user-manager
common_checks
check "a system unit is out of reach, and guard says so" spares_the_system_unit
check "the fleet recipe's unit and config start with the user's systemd" starts_for_the_fleet
exit "$failed"
