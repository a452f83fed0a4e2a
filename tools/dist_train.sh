#!/usr/bin/env bash
usage="usage: $0 CONFIG PROCESSES [arguments of train.py]"
exec bash "$(dirname "$0")/dist_launch.sh" train "${2:?$usage}" "$1" "${@:3}"
