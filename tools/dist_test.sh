#!/usr/bin/env bash
usage="usage: $0 CONFIG CHECKPOINT PROCESSES [arguments of test.py]"
exec bash "$(dirname "$0")/dist_launch.sh" test "${3:?$usage}" "$1" "$2" "${@:4}"
