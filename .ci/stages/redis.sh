#!/usr/bin/env bash
# Three engines that publish to Redis: hand-offs, and routing round a stall.
source "$(dirname "$0")/../stage.sh"
start_redis
export REAL_ENGINE_STATE_URI=$redis_uri
for n in 0 1 2; do ENGINE_STATE_URI=$redis_uri start_engine $n; done
wait_for_engines
run_tests tests/real/test_handoff.py tests/real/test_stall.py
